//! The lines of a chart's template that are rendered only where an API is served.

use std::ops::Range;

const TEST: &str = "APIVersions.Has";

/// Those within an `if` that asks for an API that `is_lacking`.
pub(super) fn dormant_lines(text: &str, is_lacking: impl Fn(&str) -> bool) -> Vec<Range<usize>> {
    if !text.contains(TEST) {
        return Vec::new();
    }
    // For each open block, the line at which its branch began, if that branch is never taken.
    let (mut blocks, mut dormant, mut line) = (Vec::<Option<usize>>::new(), Vec::new(), 1);
    for (index, part) in text.split("{{").enumerate() {
        let action = part.split("}}").next().filter(|_| index > 0).unwrap_or_default();
        let words = Vec::from_iter(
            action
                .split(|c: char| c.is_whitespace() || "()".contains(c))
                .filter(|it| !["", "-"].contains(it)),
        );
        let asks =
            |pair: &[&str]| pair[0].ends_with(TEST) && is_lacking(pair[1].trim_matches(['"', '`']));
        let start = (words.windows(2).any(asks)
            && !words.iter().any(|it| ["not", "or", "eq", "ne"].contains(it)))
        .then_some(line);
        if let Some(&("else" | "end")) = words.first() {
            dormant.extend(blocks.pop().flatten().map(|first| first..line));
        }
        match words.first() {
            Some(&("if" | "else")) => blocks.push(start),
            Some(&("block" | "define" | "range" | "with")) => blocks.push(None),
            _ => {}
        }
        line += part.matches('\n').count();
    }
    dormant
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_branch_that_needs_a_missing_api_is_dormant() {
        let lines = |condition: &str| {
            let text = format!(
                "a\n{{{{- if {condition} }}}}\n{{{{ range .x }}}}\nb\n{{{{ end }}}}\nc\n{{{{- else }}}}\nd\n{{{{- end }}}}\n"
            );
            Vec::from_iter(dormant_lines(&text, |it| it == "old").into_iter().flatten())
        };
        assert_eq!(
            lines(r#"and .Values.on ($.Capabilities.APIVersions.Has "old")"#),
            [2, 3, 4, 5, 6]
        );
        for other in [
            r#".Capabilities.APIVersions.Has "new""#,
            r#"not (.Capabilities.APIVersions.Has "old")"#,
            r#"or .Values.on (.Capabilities.APIVersions.Has "old")"#,
        ] {
            assert!(lines(other).is_empty(), "{other}");
        }
    }
}
