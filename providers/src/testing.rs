//! Stand-ins for the platforms' APIs and NetBox's, on loopback, and a cluster to make on them.

pub(crate) mod cloudstack;
pub(crate) mod proxmox;
pub(crate) mod server;

use std::{
    fmt::Debug,
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use anyhow::Result;
use nodekiln_bootstrap::{Secrets, payload::Payloads};
use nodekiln_host::{Progress, Settings};
use nodekiln_profiles::{ClusterFile, Sha256Digest, cluster, read::Text};
use nodekiln_project::{NeedsSecrets, Project};

use self::server::{Handler, Mishap, Server};
use crate::{
    cloudstack::CloudStack,
    platform::{ImageMark, Order, Platform},
    proxmox::Proxmox,
};

pub(crate) static SECRETS: LazyLock<Secrets> =
    LazyLock::new(|| Secrets::generate(SystemTime::now()).unwrap());

pub(crate) struct Quiet;

impl Progress for Quiet {
    fn note(&self, _: &str) {}
    fn activity(&self, _: &str) {}
}

pub(crate) fn settings() -> Settings {
    Settings::new([
        ("TOKEN", proxmox::TOKEN),
        ("SECRET", cloudstack::SECRET),
        ("WRONG", "a@pve!b=c"),
    ])
}

pub(crate) fn project(keys: &str) -> Project {
    let text = format!("name = 'edge'\nprofile = 'debian13-k3s-1.36'\n{keys}");
    Project::new(
        ClusterFile::parse(Text::new("edge.toml", &text), None).unwrap(),
        None,
        NeedsSecrets::No,
        &settings(),
    )
    .unwrap()
}

/// What `apply` does with a platform. An image is the text that its file holds.
pub(crate) struct Rig {
    pub(crate) project: Project,
    pub(crate) platform: Box<dyn Platform>,
}

impl Rig {
    pub(crate) fn new(keys: &str) -> Self {
        let project = project(keys);
        let (file, id) = (&project.file, &SECRETS.id);
        let platform: Box<dyn Platform> = match file.spec.platform().unwrap() {
            cluster::Platform::Proxmox(it) => {
                Box::new(Proxmox::new(file, it, id, &settings(), Arc::new(Quiet)).unwrap())
            }
            cluster::Platform::CloudStack(it) => {
                Box::new(CloudStack::new(file, it, id, &settings(), Arc::new(Quiet)).unwrap())
            }
        };
        Self { project, platform }
    }

    pub(crate) fn create(&self, node: &str, image: &str) -> Result<()> {
        let (Project { plan, contents, inputs, .. }, disk) =
            (&self.project, tempfile::NamedTempFile::new()?);
        std::fs::write(&disk, image)?;
        let payloads =
            &Payloads { plan, contents: &contents.cluster, secrets: &SECRETS, inputs, addons: &[] };
        self.platform.create(&Order {
            node: plan.node(&node.parse()?)?,
            payloads,
            disk: disk.path(),
            sha256: Sha256Digest::of(image),
        })
    }

    pub(crate) fn create_all(&self, image: &str) {
        let present = self.platform.machines().unwrap();
        let lacking = self.project.plan.nodes().iter().filter(|it| !present.contains_key(&it.name));
        lacking.for_each(|it| self.create(it.name.as_str(), image).unwrap());
        self.tidy(image, true).unwrap();
    }

    pub(crate) fn tidy(&self, image: &str, acts: bool) -> Result<bool> {
        self.platform.tidy(&self.project.plan, &[ImageMark::from(Sha256Digest::of(image))], acts)
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let (plan, headline) =
            (&self.project.plan, |it: &String| it.lines().next().unwrap().to_owned());
        self.platform
            .problems(plan, &Vec::from_iter(plan.nodes()))
            .unwrap()
            .iter()
            .map(headline)
            .collect()
    }
}

/// Takes `edge-cp-1` through its life, with each mishap at each write in turn, and at some reads. A step must end
/// well, or else in an error with a hint and then well when it is run again. `look` sums the platform up.
pub(crate) fn survives_every_mishap<H: Handler + Clone, T: PartialEq + Debug>(
    empty: H,
    keys: impl Fn(&Server<H>) -> String,
    look: impl Fn(&H) -> T,
) {
    let steps: [fn(&Rig) -> Result<()>; 4] = [
        |rig| rig.create("edge-cp-1", "old").and_then(|()| rig.tidy("old", true)).map(drop),
        |rig| rig.platform.delete(&"edge-cp-1".parse()?),
        |rig| rig.create("edge-cp-1", "new").and_then(|()| rig.tidy("new", true)).map(drop),
        |rig| rig.platform.end(true).map(drop),
    ];
    let (server, mut before) = (Server::start(empty.clone()), empty);
    let rig = Rig::new(&keys(&server));
    for step in steps {
        server.reset(before.clone(), None);
        step(&rig).unwrap();
        let (after, calls) = (server.state().clone(), server.calls());
        for (at, writes) in
            calls.into_iter().enumerate().filter(|(at, writes)| *writes || at % 4 == 0)
        {
            let mishaps: &[_] = if writes {
                &[Mishap::Lost, Mishap::Status(429), Mishap::TaskFails]
            } else {
                &[Mishap::Status(503)]
            };
            for &mishap in mishaps {
                server.reset(before.clone(), Some((at, mishap)));
                if let Err(error) = step(&rig) {
                    assert!(
                        mishap == Mishap::TaskFails && format!("{error:#}").contains("\nhint: "),
                        "{mishap:?} at {at}: {error:#}"
                    );
                    step(&rig).unwrap();
                }
                assert_eq!(look(&server.state()), look(&after), "{mishap:?} at {at}");
            }
        }
        before = after;
    }
}

/// 100 nodes take at most 12 times the requests of 10, and with nothing to do none writes.
pub(crate) fn scales_evenly<H: Handler + Clone>(
    empty: H,
    keys: impl Fn(&Server<H>, usize) -> String,
) {
    let [ten, hundred] = [10, 100].map(|size| {
        let server = Server::start(empty.clone());
        let rig = Rig::new(&keys(&server, size - 1));
        rig.create_all("old");
        let (made, state) = (server.calls().len(), server.state().clone());
        server.reset(state, None);
        assert_eq!(rig.platform.machines().unwrap().len(), size);
        assert!(
            !rig.tidy("old", false).unwrap()
                && !rig.tidy("old", true).unwrap()
                && !server.calls().contains(&true)
        );
        made
    });
    assert!(hundred <= 12 * ten, "{ten} and {hundred}");
}
