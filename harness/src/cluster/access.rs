//! Reaches a cluster's API, and its nodes' shells.

use std::{process::Command, rc::Rc};

use anyhow::Result;
use nodekiln_host::files;
use nodekiln_profiles::Name;

use super::Cluster;
use crate::{
    api,
    fault::{Fault, Log},
    ssh::{Output, Ssh},
};

impl Cluster {
    pub fn kubeconfig(&self) -> Result<String> {
        self.kubeconfig_of(&self.api_server().name)
    }

    /// One that leads to this server's own API server.
    pub(super) fn kubeconfig_of(&self, server: &Name) -> Result<String> {
        let port = self.ports(server)?.api;
        self.keys.secrets.kubeconfig(&self.plan, &format!("127.0.0.1:{port}"))
    }

    /// OpenSSH's client, set to log in to `node` as root and to accept only that node's host key.
    pub fn ssh_command(&self, node: &Name) -> Result<Command> {
        let port = self.ports(node)?.ssh;
        let known_hosts = format!("{node}.known_hosts");
        let host_key = &self.keys.secrets.host_key(node)?.public;
        files::write(&self.state.sockets.join(&known_hosts), format!("{node} {host_key}\n"))?;
        files::write_private(
            &self.state.sockets.join("identity"),
            self.keys.identity.private.expose(),
        )?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &port.to_string(), "-i"])
            .arg(self.state.sockets.join("identity"));
        for option in [
            format!("UserKnownHostsFile={}", self.state.sockets.join(known_hosts).display()),
            format!("HostKeyAlias={node}"),
            "StrictHostKeyChecking=yes".to_owned(),
            "IdentitiesOnly=yes".to_owned(),
        ] {
            ssh.args(["-o", &option]);
        }
        ssh.arg("root@127.0.0.1");
        Ok(ssh)
    }

    pub(crate) async fn api(&self) -> Result<&kube::Client> {
        self.client.get_or_try_init(async || api::connect(&self.kubeconfig()?).await).await
    }

    /// Runs a script as root and returns its output. A failing script is a fatal fault.
    pub(crate) async fn run(&self, node: &Name, script: &str) -> Result<String> {
        let output = self.try_run(node, script).await?;
        if !output.succeeded {
            let cause = format!("`{script}` failed on {node}: {}", files::tail(&output.text, 5));
            return Err(Fault::fatal(node, Log::Journal, cause));
        }
        Ok(output.text)
    }

    /// Fails only if the node cannot be reached. The output has no secret in it.
    pub(crate) async fn try_run(&self, node: &Name, script: &str) -> Result<Output> {
        let output =
            async { self.session(node).await?.run(script).await }.await.map_err(|error| {
                Fault::pending(
                    node,
                    Log::Console,
                    format!("{node} does not answer on SSH: {error:#}"),
                )
            })?;
        Ok(Output { text: self.redact(&output.text), ..output })
    }

    pub(crate) fn redact(&self, text: &str) -> String {
        self.keys.secrets.redact(&self.keys.inputs, text)
    }

    /// Logging in is costly under emulation, so each node's connection is kept.
    async fn session(&self, node: &Name) -> Result<Rc<Ssh>> {
        if let Some(session) = self.sessions.borrow().get(node).filter(|ssh| !ssh.is_closed()) {
            return Ok(session.clone());
        }
        let host_key = self.keys.secrets.host_key(node)?;
        let session =
            Rc::new(Ssh::connect(self.ports(node)?.ssh, host_key, &self.keys.identity).await?);
        self.sessions.borrow_mut().insert(node.clone(), session.clone());
        Ok(session)
    }
}
