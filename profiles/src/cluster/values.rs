//! The single values of a cluster file.

use std::{fmt, net::Ipv4Addr, str::FromStr};

use ipnet::Ipv4Net;
use serde::Deserialize;

use crate::{InvalidValue, Name, keyword_enum};

/// An IPv4 range whose host bits are zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cidr(pub Ipv4Net);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address(pub Ipv4Addr);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Host {
    Address(Ipv4Addr),
    Name(String),
}

/// A unicast address. It is read with colons or hyphens, and written in lower case with colons.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MacAddress(pub [u8; 6]);

/// Written `key=value:Effect` or `key:Effect`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: Option<String>,
    pub effect: TaintEffect,
}

keyword_enum! {
    pub enum TaintEffect {
        NoSchedule = "NoSchedule",
        PreferNoSchedule = "PreferNoSchedule",
        NoExecute = "NoExecute",
    }
}

/// Where a secret is read from. It is never written in the file itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SecretSource {
    Env(String),
    File(String),
}

impl FromStr for Cidr {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.parse::<Ipv4Net>() {
            Ok(range) if range == range.trunc() => Ok(Self(range)),
            Ok(_) => Err(InvalidValue::new(text, "the start of a range: set its host bits to 0")),
            Err(_) => Err(InvalidValue::new(text, "an IPv4 range such as 10.20.0.0/24")),
        }
    }
}

impl FromStr for Address {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.parse().map(Self).map_err(|_| InvalidValue::new(text, "an IPv4 address"))
    }
}

impl FromStr for Host {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        let name = text.to_ascii_lowercase();
        let is_name = name.split('.').all(|label| label.parse::<Name>().is_ok())
            && name.contains(|c: char| c.is_ascii_alphabetic());
        let expected = "a host name or an IPv4 address, without a scheme or a port";
        is_name.then_some(Self::Name(name)).ok_or_else(|| InvalidValue::new(text, expected))
    }
}

impl FromStr for MacAddress {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let mut bytes = [0; 6];
        let pairs: Vec<&str> = text.split([':', '-']).collect();
        let valid = pairs.iter().all(|pair| pair.len() == 2)
            && hex::decode_to_slice(pairs.concat(), &mut bytes).is_ok()
            && bytes[0] & 1 == 0;
        valid.then_some(Self(bytes)).ok_or_else(|| InvalidValue::new(text, "a unicast MAC address"))
    }
}

impl FromStr for Taint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || InvalidValue::new(text, "a taint such as `gpu=true:NoSchedule`");
        let (rest, effect) = text.rsplit_once(':').ok_or_else(invalid)?;
        let (key, value) =
            rest.split_once('=').map_or((rest, None), |(key, value)| (key, Some(value)));
        if key.is_empty() {
            return Err(invalid());
        }
        Ok(Self { key: key.to_owned(), value: value.map(str::to_owned), effect: effect.parse()? })
    }
}

impl<'de> Deserialize<'de> for SecretSource {
    /// No error repeats the value, which may be the secret itself.
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(input)?;
        let entry =
            value.as_table().filter(|table| table.len() == 1).and_then(|table| table.iter().next());
        match entry.map(|(key, value)| (key.as_str(), value.as_str().map(str::trim))) {
            Some(("env", Some(name))) => Ok(Self::Env(name.to_owned())),
            Some(("file", Some(path))) => Ok(Self::File(path.to_owned())),
            _ => Err(serde::de::Error::custom(
                "a secret is given as { env = \"VARIABLE\" } or { file = \"path\" }, never in this file",
            )),
        }
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => f.pad(name),
        }
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "{}={value}:{}", self.key, self.effect),
            None => write!(f, "{}:{}", self.key, self.effect),
        }
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "the variable {name}"),
            Self::File(path) => write!(f, "the file {path}"),
        }
    }
}

crate::given_schema!(SecretSource, {
    "type": "object",
    "properties": {"env": {"type": "string"}, "file": {"type": "string"}},
    "additionalProperties": false,
    "minProperties": 1,
    "maxProperties": 1,
});
crate::serde_as_string!(Cidr);
crate::serde_as_string!(Address);
crate::serde_as_string!(Host);
crate::serde_as_string!(MacAddress);
crate::serde_as_string!(Taint);

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<T: FromStr + ToString>(text: &str) -> Option<String> {
        Some(text.parse::<T>().ok()?.to_string())
    }

    #[test]
    fn values_are_normalised_or_refused() {
        assert_eq!(round_trip::<MacAddress>("BC-24-11-00-00-0A").unwrap(), "bc:24:11:00:00:0a");
        assert_eq!(round_trip::<MacAddress>("01:00:5e:00:00:01"), None);
        assert_eq!(round_trip::<Host>("API.example.com").unwrap(), "api.example.com");
        for text in ["https://api", "api:6443", "10.0.0.256", ""] {
            assert_eq!(round_trip::<Host>(text), None, "{text}");
        }
        for text in ["gpu=a:b:NoSchedule", "gpu:NoExecute"] {
            assert_eq!(round_trip::<Taint>(text).unwrap(), text);
        }
        assert_eq!(round_trip::<Taint>("gpu=true"), None);
        assert_eq!(round_trip::<Cidr>("10.0.0.1/24"), None);
    }
}
