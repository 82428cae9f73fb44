//! Finds the images that objects use, and guesses those of a chart that is not rendered.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use nodekiln_profiles::OciReference;
use serde_json::Value;

use super::{
    chart::{self, Metadata},
    folder::Files,
};

type Images = BTreeSet<OciReference>;

/// Every container's image, and any other `image` key that gives a tag or digest, as operators'
/// resources do.
pub(super) fn objects(objects: &[Value]) -> Result<Images> {
    let mut images = Images::new();
    for object in objects {
        let kind = object["kind"].as_str().unwrap_or_default();
        if !matches!(kind, "CustomResourceDefinition" | "ConfigMap" | "Secret") {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            walk_object(object, false, &mut images).with_context(|| format!("{kind} `{name}`"))?;
        }
    }
    Ok(images)
}

fn walk_object(value: &Value, is_container: bool, images: &mut Images) -> Result<()> {
    match value {
        Value::Array(items) => {
            items.iter().try_for_each(|it| walk_object(it, is_container, images))
        }
        Value::Object(map) => {
            let image = value["image"].as_str().map(str::trim).unwrap_or_default();
            // A policy's pattern or an operator's template is no image, and no mistake either.
            if is_container && !image.is_empty() && !image.contains(['*', '?', '{', '$', '!', '|'])
            {
                images.insert(image.parse()?);
            } else {
                images.extend(explicit(image));
            }
            map.iter().try_for_each(|(key, value)| {
                let is_list =
                    matches!(&**key, "containers" | "initContainers" | "ephemeralContainers");
                walk_object(value, is_list, images)
            })
        }
        _ => Ok(()),
    }
}

/// The images that the chart's values spell out in the usual ways, leaving out disabled parts, and
/// those written plainly in its templates.
pub(super) fn chart(files: &Files, given: &Value) -> Result<Images> {
    let metadata = Metadata::of(files)?;
    let mut values = chart::read(files, "values.yaml")?;
    merge(&mut values, given);
    let mut images = Images::new();
    let mut own_values = values.clone();
    for (subchart, files) in chart::subcharts(files)? {
        let dependency = metadata.dependencies.iter().flatten().find(|it| it.name == subchart.name);
        let key = dependency.and_then(|it| it.alias.as_ref()).unwrap_or(&subchart.name);
        let conditions = dependency.and_then(|it| it.condition.as_deref()).unwrap_or_default();
        let flag = |path: &str| path.trim().split('.').fold(&values, |at, key| &at[key]).as_bool();
        let given = own_values.as_object_mut().and_then(|map| map.remove(key)).unwrap_or_default();
        if conditions.split(',').find_map(flag) != Some(false) {
            images.extend(chart(&files, &given)?);
        }
    }
    walk_values("", &own_values, metadata.app_version.as_deref(), &mut images);
    let is_installed = |name: &str| name.starts_with("templates/") && !name.contains("/tests/");
    for (_, template) in files.iter().filter(|(name, _)| is_installed(name)) {
        for line in String::from_utf8_lossy(template).lines() {
            let image = line.trim_start_matches([' ', '-']).strip_prefix("image:");
            images.extend(image.and_then(|it| explicit(it.trim().trim_matches(['"', '\'']))));
        }
    }
    Ok(images)
}

fn merge(values: &mut Value, given: &Value) {
    match (values, given) {
        (Value::Object(map), Value::Object(given)) => {
            given
                .iter()
                .for_each(|(key, given)| merge(map.entry(key).or_insert(Value::Null), given));
        }
        (_, Value::Null) => {}
        (values, given) => *values = given.clone(),
    }
}

fn walk_values(key: &str, value: &Value, app_version: Option<&str>, images: &mut Images) {
    let is_image = key.to_lowercase().ends_with("image");
    match value {
        Value::String(text) if is_image => images.extend(explicit(text)),
        Value::Array(items) => {
            items.iter().for_each(|it| walk_values(key, it, app_version, images))
        }
        Value::Object(map) if value["enabled"] != false => {
            let name_keys: &[_] =
                if is_image { &["repository", "name", "image"] } else { &["image"] };
            if let Some(image) = assemble(value, name_keys, app_version) {
                images.insert(image);
            }
            map.iter().for_each(|(key, value)| walk_values(key, value, app_version, images));
        }
        _ => {}
    }
}

/// An image that is given in parts.
fn assemble(parts: &Value, name_keys: &[&str], app_version: Option<&str>) -> Option<OciReference> {
    let part = |key: &&str| match &parts[key] {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    };
    let name = name_keys.iter().find_map(part).filter(|name| explicit(name).is_none())?;
    let registry = part(&"registry").map(|it| format!("{}/", it.trim_end_matches('/')));
    let tag =
        ["tag", "imageTag", "version"].iter().find_map(part).or(app_version.map(str::to_owned))?;
    let digest = part(&"digest").filter(|_| parts["useDigest"] != false).map(|it| format!("@{it}"));
    format!("{}{name}:{tag}{}", registry.unwrap_or_default(), digest.unwrap_or_default())
        .parse()
        .ok()
}

/// An image's name that spells out its tag or digest.
fn explicit(text: &str) -> Option<OciReference> {
    text.rsplit('/').next().filter(|last| last.contains(':')).and_then(|_| text.parse().ok())
}

#[cfg(test)]
mod tests {
    use nodekiln_bootstrap::addons::read_yaml;
    use serde_json::json;

    use super::*;

    fn names(images: Result<Images>) -> Vec<String> {
        images.unwrap().iter().map(|image| image.to_string().replace("r.test/", "")).collect()
    }

    #[test]
    fn containers_and_custom_resources_give_images() {
        let text = "kind: CronJob\nspec: {a: {initContainers: [{image: r.test/a}], containers: [{image: '*'}]}}\n\
            ---\nkind: Prometheus\nspec: {image: 'r.test/b:2', icon: {image: logo.png}}\n\
            ---\nkind: ConfigMap\ndata: {image: 'r.test/c:3'}\n";
        assert_eq!(names(objects(&read_yaml("f", text).unwrap())), ["a:latest", "b:2"]);
        let typo = json!({ "kind": "Pod", "spec": { "containers": [{ "image": "Nginx:1" }] } });
        assert!(
            format!("{:#}", objects(&[typo]).unwrap_err()).contains("`Nginx:1` is not an image")
        );
    }

    #[test]
    fn a_chart_gives_the_images_of_its_enabled_parts() {
        let files = [
            (
                "Chart.yaml",
                "name: a\nappVersion: 1.10\ndependencies: [{name: db, condition: use.db}]",
            ),
            (
                "values.yaml",
                "image: {repository: r.test/main, tag: ''}\n\
                 operator: {registry: r.test, image: operator, version: v2}\n\
                 ui: {enabled: false, image: 'r.test/ui:3'}\n\
                 initImage: r.test/init:4\nuse: {db: true}\n",
            ),
            ("templates/job.yaml", "  - image: \"r.test/job:5\"\n    image: {{ .Values.x }}\n"),
            ("templates/tests/t.yaml", "image: r.test/test:6\n"),
            ("charts/db/Chart.yaml", "name: db\nappVersion: '7'"),
            ("charts/db/values.yaml", "image: {registry: r.test, repository: db}"),
        ];
        let files = files.map(|(name, text)| (name.to_owned(), text.into())).into();
        assert_eq!(
            names(chart(&files, &json!({}))),
            ["db:7", "init:4", "job:5", "main:1.10", "operator:v2"]
        );
        let given =
            json!({ "ui": { "enabled": true }, "use": { "db": false }, "image": { "tag": 9 } });
        assert_eq!(
            names(chart(&files, &given)),
            ["init:4", "job:5", "main:9", "operator:v2", "ui:3"]
        );
    }
}
