//! Reaches the hosts' shells, and through those connections the API.

use std::path::Path;

use anyhow::{Result, ensure};
use nodekiln_bootstrap::hosts::HOME;
use nodekiln_cluster::{Endpoint, Output, Shell, api};
use nodekiln_host::files;
use nodekiln_profiles::{Name, Sha256Digest};

use super::Hosts;

impl Shell for Hosts {
    async fn run(&self, node: &Name, script: &str) -> Result<Output> {
        self.link(node).await?.run(script).await
    }

    async fn follow(&self, node: &Name, script: &str, seen: &dyn Fn(&str)) -> Result<Output> {
        self.link(node).await?.follow(script, seen).await
    }

    async fn download(&self, node: &Name, script: &str, file: &Path) -> Result<Output> {
        self.link(node).await?.feed(script, &mut fs_err::File::create(file)?).await
    }

    /// A host keeps the last file under its digest, so that a run which resumes need not copy it again.
    async fn put(&self, node: &Name, file: &Path) -> Result<String> {
        let (host, digest, folder) =
            (self.host(node)?, self.digest(file)?, format!("{HOME}/bundles"));
        let path = format!("{folder}/{digest}.tar");
        if host.bundle.get() != Some(digest)
            && !self.run(node, &format!("[ -e {path} ]")).await?.succeeded
        {
            let script = format!(
                "umask 077\nrm -rf {folder}\nmkdir -p {folder}\nsum=$(tee {path}.$$ | sha256sum)\n\
                 [ \"${{sum%% *}}\" = {digest} ] || {{ echo 'it arrived damaged'; exit 1; }}\nsync {path}.$$\nmv {path}.$$ {path}\n"
            );
            let size = fs_err::metadata(file)?.len();
            self.copied
                .update(|(done, all)| if done < all { (done, all + size) } else { (0, size) });
            let sent = |part| {
                self.copied.update(|(done, all)| (done + part, all));
                let (done, all) = self.copied.get();
                self.progress.transfer("copying to the hosts", done, all);
            };
            let _turn = self.copies.acquire().await?;
            let output = self.link(node).await?.send(&script, file, sent).await?;
            ensure!(output.succeeded, "{}", files::tail(&output.text, 1));
            self.progress
                .note(&format!("{node}: copied {} MiB", size.div_ceil(nodekiln_host::MIB)));
        }
        host.bundle.set(Some(digest));
        Ok(path)
    }

    async fn take_back(&self, _: &Name) -> Result<()> {
        Ok(())
    }
}

impl Endpoint for Hosts {
    async fn client(&self, server: Option<&Name>) -> Result<kube::Client> {
        let record = self.record();
        let fittest = || record.fittest_server(|it| self.is_on(it));
        let host = self.host(server.unwrap_or_else(fittest))?;
        let port = self.link_to(host).await?.api_port().await?;
        if let Some((_, client)) = host.client.borrow().as_ref().filter(|it| it.0 == port) {
            return Ok(client.clone());
        }
        let kubeconfig = record.keys.secrets.kubeconfig_for(
            &record.plan,
            Some(&format!("127.0.0.1:{port}")),
            None,
        )?;
        let client = api::connect(&kubeconfig).await?;
        host.client.replace(Some((port, client.clone())));
        Ok(client)
    }

    fn full_name(&self, node: &Name) -> String {
        self.record().plan.full_name(node)
    }
}

impl Hosts {
    fn digest(&self, file: &Path) -> Result<Sha256Digest> {
        if let Some(digest) = self.digests.borrow().get(file) {
            return Ok(*digest);
        }
        let digest = nodekiln_store::digest::sha256_of_file(file)?;
        self.digests.borrow_mut().insert(file.into(), digest);
        Ok(digest)
    }
}
