//! The program's own `--help`, with the commands grouped by job. clap can only list them.

use std::fmt::Write;

use clap::Command;

pub(crate) const GROUPS: [(&str, &[&str]); 7] = [
    ("Start", &["init", "doctor", "profiles", "validate", "schema", "completions"]),
    ("Bake and release images", &["lock", "build", "verify", "audit", "diff", "release"]),
    ("Test", &["e2e", "check-apis"]),
    ("Run a local cluster", &["up", "scale", "upgrade", "checkpoint", "restore"]),
    (
        "Run a real cluster",
        &["plan", "apply", "backup", "recover", "rotate", "secrets", "cloud-init", "emit"],
    ),
    ("Work with any cluster", &["status", "logs", "ssh", "kubeconfig", "destroy"]),
    ("Look after the store", &["export", "import", "gc"]),
];

pub(crate) fn grouped(program: Command) -> Command {
    let (heading, word) = (*program.get_styles().get_header(), *program.get_styles().get_literal());
    let mut template = "{about}\n\n{usage-heading} {usage}\n".to_owned();
    for (job, names) in GROUPS {
        write!(template, "\n{heading}{job}:{heading:#}\n").ok();
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            writeln!(template, "  {word}{:12}{word:#} {about}", command.get_name()).ok();
        }
    }
    program.help_template(format!(
        "{template}\n{heading}Options:{heading:#}\n{{options}}\n\n\
         `nodekiln help COMMAND` gives a command's flags, and an example."
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let program = crate::Cli::command();
        let shown = program.get_subcommands().filter(|it| !it.is_hide_set());
        let mut shown = Vec::from_iter(shown.map(Command::get_name));
        let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|it| it.1).copied());
        shown.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, shown);
    }
}
