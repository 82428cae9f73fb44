//! Addresses of servers, as users write them.

pub fn is_http(url: &str) -> bool {
    ["http://", "https://"].iter().any(|scheme| url.trim_start().starts_with(scheme))
}

/// An address without the `user:password@` that it may hold.
pub fn without_credentials(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}
