//! `plan`: shows what a cluster file expands to, and changes nothing.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    fleet::Fleet,
    output::{self, Output},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln plan edge.toml --output json")]
pub(crate) struct Args {
    /// A cluster file
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let Fleet { file, plan, .. } = Fleet::load(&args.file)?;
    let header = ["NODE", "ROLE", "ADDRESS", "MAC", "CPUS", "MEMORY", "DISK"].map(String::from);
    let rows = plan.nodes().iter().map(|node| {
        let cells: [&dyn ToString; 7] = [
            &node.name,
            &node.role,
            &node.address,
            &node.mac,
            &node.cpus,
            &node.memory,
            &node.disk,
        ];
        cells.map(ToString::to_string)
    });
    let text = format!(
        "cluster {} from {}\nnodes {}, pods {}, services {}\n\n{}",
        plan.name,
        file.profile()?,
        plan.network.cidr,
        plan.pod_cidr,
        plan.service_cidr,
        output::table(std::iter::once(header).chain(rows)),
    );
    args.output.print(text, &plan)
}
