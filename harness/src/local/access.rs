//! Reaches a cluster's API, and its nodes' shells.

use std::{path::Path, process::Command, rc::Rc};

use anyhow::Result;
use nodekiln_bootstrap::Login;
use nodekiln_cluster::{Endpoint, Output, Shell, api};
use nodekiln_host::files;
use nodekiln_profiles::Name;

use super::LocalSite;
use crate::{Driver, ssh::Ssh};

impl Shell for LocalSite {
    async fn run(&self, node: &Name, script: &str) -> Result<Output> {
        self.follow(node, script, &|_| {}).await
    }

    async fn follow(&self, node: &Name, script: &str, seen: &dyn Fn(&str)) -> Result<Output> {
        self.session(node).await?.run(script, seen).await
    }

    async fn download(&self, node: &Name, script: &str, file: &Path) -> Result<Output> {
        self.session(node).await?.download(script, &mut fs_err::File::create(file)?).await
    }

    async fn put(&self, node: &Name, file: &Path) -> Result<String> {
        match self.driver() {
            Driver::Qemu(_) => self.plug_bundle(node, file).await,
            Driver::Container => self.container_folder(node).share(file),
        }
    }

    async fn take_back(&self, node: &Name) -> Result<()> {
        match self.driver() {
            Driver::Qemu(_) => self.unplug_bundle(node).await,
            Driver::Container => self.container_folder(node).unshare(),
        }
    }
}

impl Endpoint for LocalSite {
    async fn client(&self, server: Option<&Name>) -> Result<kube::Client> {
        if let Some(client) = self.client.borrow().as_ref().filter(|_| server.is_none()) {
            return Ok(client.clone());
        }
        let client = api::connect(&self.kubeconfig(server, None)?).await?;
        if server.is_none() {
            self.client.replace(Some(client.clone()));
        }
        Ok(client)
    }

    fn full_name(&self, node: &Name) -> String {
        self.saved().record.plan.full_name(node)
    }
}

impl LocalSite {
    /// One that leads to this server's own API server, or else to one that is fit to serve.
    pub(super) fn kubeconfig(
        &self,
        server: Option<&Name>,
        login: Option<&Login>,
    ) -> Result<String> {
        let record = &self.saved().record;
        let port = self.ports(server.unwrap_or(record.fittest_server(|it| self.is_on(it))))?.api;
        record.keys.secrets.kubeconfig_for(&record.plan, Some(&format!("127.0.0.1:{port}")), login)
    }

    /// OpenSSH's client, set to log in to `node` as root and to accept only that node's host key.
    pub fn ssh_command(&self, node: &Name) -> Result<Command> {
        let (port, saved) = (self.ports(node)?.ssh, self.saved());
        let known_hosts = format!("{node}.known_hosts");
        let host_key = &saved.record.keys.secrets.host_key(node)?.public;
        files::write(&saved.rig.sockets.join(&known_hosts), format!("{node} {host_key}\n"))?;
        files::write_private(&saved.rig.sockets.join("identity"), saved.identity.private.expose())?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &port.to_string(), "-i"])
            .arg(saved.rig.sockets.join("identity"));
        for option in [
            format!("UserKnownHostsFile={}", saved.rig.sockets.join(known_hosts).display()),
            format!("HostKeyAlias={node}"),
            "StrictHostKeyChecking=yes".to_owned(),
            "IdentitiesOnly=yes".to_owned(),
        ] {
            ssh.args(["-o", &option]);
        }
        ssh.arg("root@127.0.0.1");
        Ok(ssh)
    }

    /// Logging in is costly under emulation, so each node's connection is kept.
    async fn session(&self, node: &Name) -> Result<Rc<Ssh>> {
        if let Some(session) = self.sessions.borrow().get(node).filter(|ssh| !ssh.is_closed()) {
            return Ok(session.clone());
        }
        let saved = self.saved();
        let host_key = &saved.record.keys.secrets.host_key(node)?;
        let session =
            Rc::new(Ssh::connect(self.ports(node)?.ssh, host_key, &saved.identity).await?);
        self.sessions.borrow_mut().insert(node.clone(), session.clone());
        Ok(session)
    }
}
