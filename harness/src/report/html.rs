//! The report as one page that loads nothing and runs no script.

use std::{
    fmt::{self, Formatter},
    time::Duration,
};

use super::{Outcome, Report, ScenarioReport, StepReport};

pub(super) struct Page<'a>(pub(super) &'a [Report]);

/// One profile's part of the page, with its place there.
struct Section<'a>(&'a Report, usize);

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "<!doctype html>\n<html lang=en><meta charset=utf-8>\
             <meta name=viewport content='width=device-width'>\
             <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <title>nodekiln e2e: {}</title>\n<style>{}</style>",
            word(self.0.iter().all(Report::passed)),
            include_str!("style.css")
        )?;
        if self.0.len() > 1 {
            f.write_str("<h1>The matrix</h1><table>\n")?;
            for (place, report) in self.0.iter().enumerate() {
                write!(f, "<tr><td>{}<td>", text(&report.profile))?;
                for (index, scenario) in report.scenarios.iter().enumerate() {
                    let (class, name) = (verdict(scenario).0, text(&scenario.name));
                    write!(
                        f,
                        "<a class='cell {class}' href=#s{place}-{index}>{name}: {class}</a>"
                    )?;
                }
            }
            f.write_str("</table>\n")?;
        }
        self.0.iter().enumerate().try_for_each(|(place, report)| Section(report, place).fmt(f))
    }
}

impl fmt::Display for Section<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let (profile, verdict) = (text(&report.profile), word(report.passed()));
        write!(f, "<h1>{profile}: <span class={verdict}>{verdict}</span></h1>\n<dl>")?;
        let facts = [
            ("Upgrade to", report.upgrade_to.clone()),
            ("Image", Some(report.image.to_string())),
            ("Driver", Some(report.driver.to_string())),
            ("Accelerator", report.accelerator.map(|kind| kind.to_string())),
            ("Aids", Some(report.aid_names())),
            ("Not proven", report.unproven_parts()),
            ("Replay", Some(report.replay.clone())),
        ];
        for (name, value) in facts {
            value.iter().try_for_each(|value| write!(f, "<dt>{name}<dd>{}", text(value)))?;
        }
        f.write_str("</dl>\n")?;
        self.overview(f)?;
        self.timeline(f)?;
        let ran = report.scenarios.iter().enumerate().filter(|(_, it)| !it.steps.is_empty());
        for (index, scenario) in ran {
            steps(f, &format!("s{}-{index}", self.1), scenario)?;
        }
        self.logs(f)
    }
}

impl Section<'_> {
    fn overview(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("<h2>Scenarios</h2><table>\n")?;
        for (index, scenario) in self.0.scenarios.iter().enumerate() {
            let (verdict, detail) = verdict(scenario);
            let name = format!("<a href=#s{}-{index}>{}</a>", self.1, text(&scenario.name));
            row(f, verdict, &name, scenario.time(), &detail)?;
        }
        f.write_str("</table>\n")
    }

    /// A lane of steps for each scenario, and one of events for each node.
    fn timeline(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Report { scenarios, events, nodes, .. } = self.0;
        let whole =
            events.last().map_or(Duration::ZERO, |event| event.at).max(Duration::from_secs(1));
        let mark = |class: &str, at: Duration, time: Duration, title: &str| {
            let [left, width] = [at, time].map(|part| 100.0 * part.div_duration_f64(whole));
            let (at, title) = (at.as_secs(), text(title));
            format!(
                "<i class={class} style='left:{left:.2}%;width:{width:.2}%' title='at {at} s: {title}'></i>"
            )
        };
        let of_scenarios = scenarios.iter().map(|scenario| {
            let mark = |it: &StepReport| mark(outcome(it).0, it.started, it.time, &it.name);
            (scenario.name.as_str(), String::from_iter(scenario.steps.iter().map(mark)))
        });
        let of_nodes = nodes.iter().map(|node| {
            let is_name = |c: char| c.is_alphanumeric() || c == '-';
            let own = events
                .iter()
                .filter(|it| it.text.split(|c| !is_name(c)).any(|word| word == node.as_str()));
            (node.as_str(), own.map(|it| mark("event", it.at, Duration::ZERO, &it.text)).collect())
        });
        writeln!(f, "<h2>Timeline of {} s</h2>", whole.as_secs())?;
        of_scenarios.chain(of_nodes).try_for_each(|(name, marks)| {
            writeln!(f, "<div class=lane>{}<div class=track>{marks}</div></div>", text(name))
        })
    }

    fn logs(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("<h2>The ends of the logs</h2>\n")?;
        self.0.excerpts.iter().try_for_each(|log| {
            let path = log.path.strip_prefix(&self.0.evidence).unwrap_or(&log.path);
            let (path, log) = (text(&path.display().to_string()), text(&log.text));
            writeln!(f, "<details><summary>{path}</summary><pre>{log}</pre></details>")
        })
    }
}

fn steps(f: &mut Formatter<'_>, id: &str, scenario: &ScenarioReport) -> fmt::Result {
    writeln!(f, "<h2 id={id}>{}</h2><table>", text(&scenario.name))?;
    for step in &scenario.steps {
        let (verdict, detail) = outcome(step);
        row(f, verdict, &text(&step.name), step.time, detail)?;
    }
    f.write_str("</table>\n")?;
    for (_, failure) in scenario.failures() {
        f.write_str("<pre>")?;
        for line in failure.to_string().lines() {
            match line.chars().next().filter(|sign| ['+', '-'].contains(sign)) {
                Some(sign) => {
                    writeln!(f, "<span class={}>{}</span>", word(sign == '+'), text(line))?
                }
                None => writeln!(f, "{}", text(line))?,
            }
        }
        f.write_str("</pre>\n")?;
    }
    Ok(())
}

/// `name` is HTML already.
fn row(
    f: &mut Formatter<'_>,
    verdict: &str,
    name: &str,
    time: Duration,
    detail: &str,
) -> fmt::Result {
    let (seconds, detail) = (time.as_secs(), text(detail));
    writeln!(f, "<tr><td class={verdict}>{verdict}<td>{name}<td class=time>{seconds} s<td>{detail}")
}

fn verdict(scenario: &ScenarioReport) -> (&'static str, String) {
    match (&scenario.skipped, scenario.failures().next()) {
        (Some(reason), _) => ("skipped", reason.clone()),
        (None, Some((step, _))) => ("failed", format!("at {step}")),
        (None, None) => ("passed", String::new()),
    }
}

fn outcome(step: &StepReport) -> (&'static str, &str) {
    match &step.outcome {
        Outcome::Passed { detail } => ("passed", detail),
        Outcome::NotApplicable { reason } => ("skipped", reason),
        Outcome::Failed(failure) => ("failed", failure.headline()),
    }
}

fn word(passed: bool) -> &'static str {
    if passed { "passed" } else { "failed" }
}

/// Escaped, and without a console's colours or other control characters.
fn text(raw: &str) -> String {
    let plain =
        console::strip_ansi_codes(raw).replace(|c: char| c.is_control() && !"\n\t".contains(c), "");
    quick_xml::escape::escape(plain).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Event, Excerpt, tests::report};

    #[test]
    fn text_from_a_guest_cannot_become_markup() {
        let (mut report, hostile) = (report(), "a '><script>x</script>");
        report.nodes.insert("a".parse().unwrap());
        report.events.push(Event { at: Duration::from_secs(9), text: hostile.into() });
        report.excerpts.push(Excerpt { path: "/runs/1/a.log".into(), text: hostile.into() });
        let page = Page(&[report]).to_string();
        assert_eq!(page.matches("a &apos;&gt;&lt;script&gt;").count(), 2);
        assert!(page.contains("Stopped &lt;kubelet&gt; &amp; more") && !page.contains("<script"));
    }
}
