//! Finds `{{ cluster.… }}` variables in a string. Any other `{{ … }}` is someone else's.

use super::Problem;
use crate::read::closest;

const PREFIX: &str = "cluster.";
const LABELS: &str = "labels.";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Variable<'a> {
    Name,
    PodCidr,
    ServiceCidr,
    ClusterDns,
    ApiHost,
    ApiPort,
    Label(&'a str),
}

const FIXED: [(&str, Variable); 6] = [
    ("name", Variable::Name),
    ("pod_cidr", Variable::PodCidr),
    ("service_cidr", Variable::ServiceCidr),
    ("cluster_dns", Variable::ClusterDns),
    ("api_host", Variable::ApiHost),
    ("api_port", Variable::ApiPort),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    Variable(Variable<'a>),
    /// `{{ cluster.… | int }}`, which is always the only piece.
    Integer(Variable<'a>),
}

impl<'a> Variable<'a> {
    /// Its last word.
    pub fn key(self) -> &'a str {
        match self {
            Self::Label(key) => key,
            _ => FIXED.iter().find(|it| it.1 == self).map_or("", |it| it.0),
        }
    }
}

/// Whether [`pieces`] would find a variable, known or not.
pub fn has_variable(text: &str) -> bool {
    next(text).is_some()
}

pub fn pieces(text: &str) -> Result<Vec<Piece<'_>>, Problem> {
    let (mut pieces, mut rest) = (Vec::new(), text);
    while let Some((before, expression, after)) = next(rest) {
        pieces.extend((!before.is_empty()).then_some(Piece::Text(before)));
        let is_alone = pieces.is_empty() && after.is_empty();
        pieces.push(match expression.split_once('|') {
            None => Piece::Variable(variable(expression)?),
            Some((name, filter)) if filter.trim() == "int" && is_alone => {
                Piece::Integer(variable(name.trim())?)
            }
            Some(_) => {
                return Err((
                    format!("`{PREFIX}{expression}` cannot be filled in"),
                    "the only filter is `| int`, on a variable that is the whole string".into(),
                ));
            }
        });
        rest = after;
    }
    pieces.extend((!rest.is_empty()).then_some(Piece::Text(rest)));
    Ok(pieces)
}

/// The text before the first variable, what follows its prefix, and the text after it.
fn next(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices('{').find_map(|(start, _)| {
        let inside = text[start..].strip_prefix("{{")?.trim_start().strip_prefix(PREFIX)?;
        let (expression, after) = inside.split_once("}}")?;
        Some((&text[..start], expression.trim(), after))
    })
}

fn variable(name: &str) -> Result<Variable<'_>, Problem> {
    if let Some(key) = name.strip_prefix(LABELS).filter(|key| !key.is_empty()) {
        return Ok(Variable::Label(key));
    }
    let known = FIXED.iter().find(|(known, _)| *known == name);
    known.map(|(_, variable)| *variable).ok_or_else(|| {
        let names = FIXED.map(|(name, _)| name);
        let hint = match closest(name, names) {
            Some(known) => format!("did you mean `{PREFIX}{known}`?"),
            None => format!("after `{PREFIX}` use one of: {}, {LABELS}KEY", names.join(", ")),
        };
        (format!("unknown variable `{PREFIX}{name}`"), hint)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cluster_variables_are_taken() {
        assert_eq!(
            pieces("{{ $labels.pod }} {{{cluster.name}}}{{ cluster.labels.a.io/b }}").unwrap(),
            [
                Piece::Text("{{ $labels.pod }} {"),
                Piece::Variable(Variable::Name),
                Piece::Text("}"),
                Piece::Variable(Variable::Label("a.io/b")),
            ]
        );
        assert!(!has_variable("{{ .cluster.name }} {{ cluster }} {{ cluster.name"));
    }

    #[test]
    fn a_number_must_stand_alone() {
        let port = pieces("{{ cluster.api_port | int }}").unwrap();
        assert_eq!(port, [Piece::Integer(Variable::ApiPort)]);
        assert!(pieces(":{{ cluster.api_port | int }}").is_err());
        assert!(pieces("{{ cluster.name | upper }}").is_err());
    }
}
