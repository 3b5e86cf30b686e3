//! The job file's `[metrics]` table.

use std::net::SocketAddr;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where to serve the series. The default is 127.0.0.1:9464, or a free port if that one is
    /// busy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<Listen>,
    /// The number of steps between inspections of each layer's values.
    pub inspect_every: Option<NonZeroU64>,
}

impl Settings {
    /// Settings that open no port, for a trainer that leaves no run behind.
    pub fn unobserved() -> Self {
        Self { listen: Some(Listen::Off), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Listen {
    Off,
    /// Port 0 stands for any free one.
    At(SocketAddr),
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "off" {
            return Ok(Self::Off);
        }
        let invalid = |_| format!("`{text}` is not an address such as `127.0.0.1:9464`, or `off`");
        text.parse().map(Self::At).map_err(invalid)
    }
}

impl From<Listen> for String {
    fn from(listen: Listen) -> Self {
        match listen {
            Listen::Off => "off".into(),
            Listen::At(address) => address.to_string(),
        }
    }
}
