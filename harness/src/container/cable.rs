//! Carries a container node's traffic: its frames to the switch, and loopback ports to its control NIC.

use std::{convert::Infallible, io, net::Ipv4Addr, os::fd::AsFd};

use tappers::{Interface, tokio::AsyncTap};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, UnixStream},
};

use crate::network::{CONTROL_ADDRESS, FRAME_PREFIX, LARGEST_FRAME, read_frame};

/// The tap device that `mount.sh` plugs into the node's hub.
pub(super) fn create_tap() -> io::Result<AsyncTap> {
    AsyncTap::new_named(Interface::new("cable")?)
}

/// Copies frames both ways between `tap` and the switch's port, which is standard input.
pub(super) async fn relay(tap: &AsyncTap) -> io::Result<Infallible> {
    let port = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    port.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(port)?.into_split();
    let inbound = async {
        let mut reader = BufReader::with_capacity(LARGEST_FRAME, reader);
        loop {
            // As on a real cable, a frame that the device refuses is lost.
            tap.send(&read_frame(&mut reader).await?[FRAME_PREFIX..]).await.ok();
        }
    };
    let outbound = async {
        let mut frame = vec![0; FRAME_PREFIX + LARGEST_FRAME];
        loop {
            let length = tap.recv(&mut frame[FRAME_PREFIX..]).await?;
            frame[..FRAME_PREFIX].copy_from_slice(&(length as u32).to_be_bytes());
            writer.write_all(&frame[..FRAME_PREFIX + length]).await?;
        }
    };
    tokio::select! {
        closed = inbound => closed,
        closed = outbound => closed,
    }
}

/// With 0, the kernel picks a free port. The socket stays in the network namespace that it is made in.
pub(super) async fn listen(port: u16) -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await
}

/// Joins each connection to `node_port` on the node's control NIC.
pub(super) async fn forward(listener: TcpListener, node_port: u16) -> io::Result<Infallible> {
    loop {
        let (mut client, _) = listener.accept().await?;
        tokio::spawn(async move {
            let mut node = TcpStream::connect((CONTROL_ADDRESS, node_port)).await?;
            client.set_nodelay(true)?;
            node.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut client, &mut node).await
        });
    }
}
