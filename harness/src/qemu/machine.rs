//! A node's QEMU command line. This is the only module that uses `qemu-command-builder`.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, TcpListener},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use nodekiln_bootstrap::{API_PORT, Node, payload::DATA_DISK_SERIAL};
use nodekiln_images::Image;
use nodekiln_profiles::cluster::MacAddress;
use qemu_command_builder::{
    QemuInstanceForX86_64,
    args::{
        accel::{Accel, TCGThreadType},
        cpu::CpuX86,
        cpu_type::CpuTypeX86_64,
        device::Device,
        display::QemuDisplay,
        drive::{Drive, DriveCacheType, DriveInterface},
        incoming::Incoming,
        machine::{self, MachineX86_64},
        machine_type::MachineTypeX86_64,
        memory::{Memory, MemoryUnit},
        netdev::{NetDev, Socket, SocketRegular},
        rtc::Rtc,
        serial::{SpecialDevice, Unix},
        smp::SMP,
    },
    common::{AccelType, OnOff},
    shell_path::ShellPath,
    shell_string::ShellString,
    to_command::ToCommand,
};
use serde::{Deserialize, Serialize};

use super::{Accelerator, Aid, emulator};

/// Every node has these on its control NIC. The address is from a range kept for documentation,
/// so no cluster file has reason to use it.
pub(crate) const CONTROL_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 15);
pub(crate) const CONTROL_MAC: MacAddress = MacAddress([0x52, 0x54, 0x00, 0xc0, 0x02, 0x0f]);

/// The PCIe port that is left empty for a disk plugged in later.
pub(super) const SPARE_PORT: &str = "spare";

/// Kubernetes' programs overflow QEMU's smaller caches of translated code.
const TRANSLATION_CACHE_MIB: u64 = 1024;

/// The loopback ports that lead to a node. Where one is 0, the kernel picks a free one.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub(crate) ssh: u16,
    pub(crate) api: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    /// With this time on the guest's clock.
    Boot(Timestamp),
    /// Paused, and waiting for its saved state.
    Restore,
}

pub(crate) struct Machine<'a> {
    pub(crate) node: &'a Node,
    pub(crate) image: &'a Image,
    pub(crate) accelerator: Accelerator,
    pub(crate) aids: &'a BTreeSet<Aid>,
    pub(crate) start: Start,
    pub(crate) ports: Ports,
    pub(crate) overlay: &'a Path,
    pub(crate) seed: &'a Path,
    pub(crate) data: Option<&'a Path>,
    pub(crate) console: &'a Path,
    pub(crate) monitor: &'a Path,
}

impl Ports {
    /// These, less any that another program has taken.
    pub(crate) fn where_free(self) -> Self {
        let keep = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_or(0, |_| port);
        Self { ssh: keep(self.ssh), api: keep(self.api) }
    }
}

impl Machine<'_> {
    /// The program and its arguments. Its standard input must be a socket to the cluster's switch.
    pub(crate) fn command(&self) -> Result<Vec<String>> {
        let (accel, cpu) = match self.accelerator {
            Accelerator::Kvm => {
                (Accel::builder().accel_type(AccelType::Kvm).build(), CpuTypeX86_64::Host)
            }
            // A model without AVX: Go programs start a third faster on it than on `max`.
            Accelerator::Tcg { .. } => (
                (Accel::builder().accel_type(AccelType::Tcg).thread(TCGThreadType::Multi))
                    .tb_size(TRANSLATION_CACHE_MIB)
                    .build(),
                if self.image.needs_avx2 {
                    CpuTypeX86_64::HaswellnoTSX
                } else {
                    CpuTypeX86_64::Westmere
                },
            ),
        };
        let q35 = machine::Machine::builder().machine_type(MachineTypeX86_64::Q35).build();
        let added = self.aids.iter().filter_map(|aid| aid.kernel_arguments(self.accelerator));
        let kernel_arguments =
            format!("{} {}", self.image.cmdline, Vec::from_iter(added).join(" "));
        let (clock, incoming) = match self.start {
            Start::Boot(clock) => (clock, None),
            Start::Restore => (Timestamp::now(), Some(vec![Incoming::Defer])),
        };
        let clock = clock.strftime("%Y-%m-%dT%H:%M:%S").to_string();
        let clock =
            clock.parse().map_err(|()| anyhow!("QEMU cannot start its clock at {clock}"))?;
        let monitor =
            Unix::builder().path(self.monitor.into()).server(OnOff::On).wait(OnOff::Off).build();
        let mut drives =
            vec![drive("root", self.overlay, "qcow2")?, drive("seed", self.seed, "raw")?];
        drives.extend(self.data.map(|path| drive("data", path, "raw")).transpose()?);
        let qemu = QemuInstanceForX86_64::builder()
            .qemu_binary(emulator().program.into())
            .machine(MachineX86_64::builder().m(q35).build())
            .accel(accel)
            .cpu(CpuX86::new(cpu))
            .smp(SMP::new(self.node.cpus.into()))
            .m(Memory::builder().mem(MemoryUnit::MegaBytes(self.node.memory.as_mib())).build())
            .rtc(Rtc::builder().base(clock).build())
            .nodefaults(true)
            .no_user_config(true)
            .display(QemuDisplay::None)
            .kernel(self.image.kernel.clone())
            .initrd(self.image.initrd.clone())
            .append(ShellString::new(kernel_arguments))
            .drive(drives)
            .netdev(networks(self.macs().count(), self.ports)?)
            .device(self.devices())
            .serial(vec![SpecialDevice::File(self.console.into())])
            .qmp(vec![SpecialDevice::Unix(monitor)])
            .maybe_incoming(incoming)
            .build();
        Ok(qemu.to_command())
    }

    fn macs(&self) -> impl Iterator<Item = &MacAddress> {
        self.node.nics.iter().flat_map(|nic| &nic.macs)
    }

    fn devices(&self) -> Vec<Device> {
        let device = |driver, properties: &[(&str, &str)]| {
            let mut device = Device::new(driver);
            for (key, value) in properties {
                device.add_prop(key, value);
            }
            device
        };
        let nic = |network: &str, mac: MacAddress| {
            let mac = mac.to_string();
            device("virtio-net-pci", &[("netdev", network), ("mac", &mac), ("romfile", "")])
        };
        let mut devices = vec![
            device("virtio-blk-pci", &[("drive", "root")]),
            device("virtio-blk-pci", &[("drive", "seed")]),
            nic("control", CONTROL_MAC),
            device("virtio-rng-pci", &[]),
            device("pcie-root-port", &[("id", SPARE_PORT), ("chassis", "1")]),
        ];
        devices
            .extend(self.macs().enumerate().map(|(index, mac)| nic(&format!("nic{index}"), *mac)));
        devices.extend(
            self.data.map(|_| {
                device("virtio-blk-pci", &[("drive", "data"), ("serial", DATA_DISK_SERIAL)])
            }),
        );
        for (index, address) in self.node.vfio.iter().enumerate() {
            let (port, chassis) = (format!("gpu{index}"), (index + 2).to_string());
            devices.push(device("pcie-root-port", &[("id", &port), ("chassis", &chassis)]));
            devices.push(device(
                "vfio-pci",
                &[("host", address.as_str()), ("bus", &port), ("rombar", "0")],
            ));
        }
        devices
    }
}

/// Guest flushes are ignored: an overlay need not survive a crash of the host.
fn drive(id: &str, path: &Path, format: &str) -> Result<Drive> {
    Ok(Drive::builder()
        .id(id.into())
        .file(ShellPath::new(option_value(path)?))
        .format(format.into())
        .interface(DriveInterface::None)
        .cache(DriveCacheType::Unsafe)
        .build())
}

/// A path as it must be written among QEMU's comma-separated options.
pub(super) fn option_value(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
    Ok(text.replace(',', ",,"))
}

/// The control network is sealed.
/// A node has one cable to the switch, so several NICs share it through a hub.
fn networks(nics: usize, ports: Ports) -> Result<Vec<NetDev>> {
    let forward = |host, port| format!("hostfwd=tcp:127.0.0.1:{host}-{CONTROL_ADDRESS}:{port}");
    let control = format!(
        "user,id=control,net=192.0.2.0/24,ipv6=off,restrict=on,{},{}",
        forward(ports.ssh, 22),
        forward(ports.api, API_PORT)
    );
    let mut networks = vec![control];
    let cable = if nics == 1 { "nic0" } else { "cable" };
    if nics > 1 {
        networks.push(format!("hubport,id=uplink,hubid=0,netdev={cable}"));
        networks.extend((0..nics).map(|index| format!("hubport,id=nic{index},hubid=0")));
    }
    let cable = SocketRegular::builder().id(cable.into()).fd("0".into()).build();
    let parse =
        |text: &String| text.parse().map_err(|error| anyhow!("cannot describe `{text}`: {error}"));
    std::iter::once(Ok(NetDev::Socket(Socket::SocketRegular(cable))))
        .chain(networks.iter().map(parse))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn a_taken_port_is_given_up() {
        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = taken.local_addr().unwrap().port();
        assert_eq!(Ports { ssh: port, api: 0 }.where_free().ssh, 0);
    }

    #[test]
    fn an_emulated_node_is_sealed_and_slowed() {
        let plan = testing::plan();
        let accelerator = Accelerator::Tcg { clock_factor: 4, host_tsc_khz: 2_000_000 };
        let machine = Machine {
            node: plan.first_server(),
            image: &testing::image(),
            accelerator,
            aids: &Aid::of_node(&testing::image(), accelerator, false),
            start: Start::Boot("2026-01-02T03:04:05Z".parse().unwrap()),
            ports: Ports::default(),
            overlay: Path::new("/state, old/disk.qcow2"),
            seed: Path::new("/state, old/seed.img"),
            data: None,
            console: Path::new("/logs/console.log"),
            monitor: Path::new("/run/node.qmp"),
        };
        insta::assert_snapshot!(machine.command().unwrap()[1..].join(" ").replace(" -", "\n-"));
    }
}
