//! What an existing host needs of its OS, to do the work of a profile's image.

use anyhow::Result;
use nodekiln_bootstrap::{recipe::NodeComponent, text::quote};
use nodekiln_profiles::{Os, Profile};

use super::{deb, driver, rpm, vendor_and_release};

pub struct Prerequisites {
    pub os: Os,
    pub all: Vec<Prerequisite>,
    /// Is followed by the names of packages.
    pub installer: &'static str,
}

pub struct Prerequisite {
    pub name: String,
    /// A shell's condition, which holds if the host has it, from whichever package.
    pub probe: String,
    /// A shell's condition, which holds if the host's repositories have it. Those that come with the
    /// OS or in the bundle have none.
    pub availability: Option<String>,
    /// Those that supply it, as a shell's words.
    pub packages: Vec<String>,
    pub is_gpu: bool,
}

impl Prerequisites {
    pub fn of(profile: &Profile) -> Result<Self> {
        let is_rpm = matches!(profile.os, Os::Rocky9 | Os::Rocky10);
        let package = |name: &str, probe: String| {
            anyhow::Ok(Prerequisite {
                name: name.to_owned(),
                probe,
                availability: None,
                packages: vec![quote(name)?],
                is_gpu: false,
            })
        };
        let mut all = vec![package("tar", "command -v tar".into())?];
        for component in nodekiln_bootstrap::requirements(profile)?.components {
            let name =
                if is_rpm { rpm::package_of(component) } else { Some(deb::package_of(component)) };
            all.extend(name.map(|name| package(name, probe(component).into())).transpose()?);
        }
        if !is_rpm {
            let probe = "! grep -qs Y /sys/module/apparmor/parameters/enabled || command -v apparmor_parser";
            all.push(package("apparmor", probe.into())?);
        }
        for name in profile.packages.named.keys() {
            let word = quote(name)?;
            all.push(package(name, match is_rpm {
                true => format!("rpm -q --whatprovides {word}"),
                false => format!("dpkg-query --show --showformat '${{db:Status-Status}}' {word} | grep -x installed"),
            })?);
        }
        if let Some(driver) = driver(profile)? {
            let (toolkit, own): (Vec<_>, Vec<_>) =
                driver.packages.iter().partition(|it| it.contains("container-toolkit"));
            let headers = if is_rpm {
                "\"kernel-devel-$(uname -r)\""
            } else {
                "\"linux-headers-$(uname -r)\""
            };
            let mut words =
                own.into_iter().chain(&driver.sources).map(quote).collect::<Result<Vec<_>>>()?;
            words.extend(driver.sources.map(|_| headers.to_owned()));
            let probe = "modinfo nvidia && command -v nvidia-smi".to_owned();
            all.push(Prerequisite {
                name: "NVIDIA's driver".into(),
                probe,
                availability: words.first().map(|word| availability(is_rpm, word)),
                packages: words,
                is_gpu: true,
            });
            for name in toolkit {
                all.push(Prerequisite {
                    is_gpu: true,
                    availability: Some(availability(is_rpm, &quote(name)?)),
                    ..package(name, "command -v nvidia-container-runtime".into())?
                });
            }
        }
        let installer = match is_rpm {
            true => "dnf install -y",
            false => {
                // A new Ubuntu host may still be in its first unattended upgrade, which holds both locks.
                "timeout 600 sh -c 'until apt-get update; do sleep 5; done' && \
                 DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends"
            }
        };
        Ok(Self { os: profile.os, all, installer })
    }

    /// By `ID` and `VERSION_ID`, from `/etc/os-release`.
    pub fn accepts(&self, id: &str, version: &str) -> bool {
        let version =
            if id == "rocky" { version.split('.').next().unwrap_or_default() } else { version };
        (id, version) == vendor_and_release(self.os)
    }
}

fn availability(is_rpm: bool, package: &str) -> String {
    match is_rpm {
        true => format!("dnf --quiet repoquery --whatprovides {package} | grep ."),
        false => format!("apt-cache show {package} | grep ."),
    }
}

fn probe(component: NodeComponent) -> &'static str {
    match component {
        NodeComponent::CniPlugins => "[ -e /opt/cni/bin/bridge ] || [ -e /usr/lib/cni/bridge ]",
        NodeComponent::Conntrack => "command -v conntrack",
        NodeComponent::Containerd => "command -v containerd && command -v ctr",
        NodeComponent::Curl => "command -v curl",
        NodeComponent::Ethtool => "command -v ethtool",
        NodeComponent::Iptables => "command -v iptables",
        NodeComponent::Zstd => "command -v zstd",
    }
}

#[cfg(test)]
mod tests {
    use nodekiln_profiles::ProfileSource;

    use super::*;

    fn of(name: &str) -> Prerequisites {
        Prerequisites::of(&ProfileSource::find(name, "".as_ref()).unwrap().load().unwrap()).unwrap()
    }

    #[test]
    fn a_host_needs_the_images_os_and_packages_and_for_a_gpu_the_modules_source() {
        let (rocky, ubuntu) = (of("rocky9-k3s-1.36-nvidia"), of("ubuntu2404-rke2-1.36"));
        assert_eq!(
            Vec::from_iter(rocky.all.iter().map(|it| it.packages.join(" "))),
            [
                "tar",
                "curl",
                "iptables-nft",
                "zstd",
                "k3s-selinux",
                "nvidia-driver-cuda kmod-nvidia-open-dkms \"kernel-devel-$(uname -r)\"",
                "nvidia-container-toolkit",
            ]
        );
        assert!(rocky.accepts("rocky", "9.4") && !rocky.accepts("rocky", "10.0"));
        assert!(ubuntu.accepts("ubuntu", "24.04") && !ubuntu.accepts("ubuntu", "24.10"));
    }
}
