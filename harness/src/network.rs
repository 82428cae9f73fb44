//! What connects a node of either driver: its control NIC, and its cable to the cluster's switch.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
};

use nodekiln_profiles::cluster::MacAddress;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Every node has these on its control NIC. The address is from a range kept for documentation,
/// so no cluster file has reason to use it.
pub(crate) const CONTROL_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 15);
pub(crate) const CONTROL_MAC: MacAddress = MacAddress([0x52, 0x54, 0x00, 0xc0, 0x02, 0x0f]);

/// A cable is a stream socket on which a frame follows its length, as this many big-endian bytes.
pub(crate) const FRAME_PREFIX: usize = 4;
/// The largest frame that QEMU sends.
pub(crate) const LARGEST_FRAME: usize = 68 << 10;

/// The loopback ports that lead to a node. Where one is 0, the kernel picks a free one.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub(crate) ssh: u16,
    pub(crate) api: u16,
}

impl Ports {
    /// These, less any that another program has taken.
    pub(crate) fn where_free(self) -> Self {
        let keep = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_or(0, |_| port);
        Self { ssh: keep(self.ssh), api: keep(self.api) }
    }
}

/// The next Ethernet frame on a cable, with its prefix.
pub(crate) async fn read_frame(cable: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = cable.read_u32().await?;
    if length as usize > LARGEST_FRAME {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; FRAME_PREFIX + length as usize];
    frame[..FRAME_PREFIX].copy_from_slice(&length.to_be_bytes());
    cable.read_exact(&mut frame[FRAME_PREFIX..]).await?;
    Ok(frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taken_port_is_given_up() {
        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = taken.local_addr().unwrap().port();
        assert_eq!(Ports { ssh: port, api: 0 }.where_free().ssh, 0);
    }
}
