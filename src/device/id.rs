//! The names of devices: `cpu` and `cuda:N`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A processor, as a job file names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum DeviceId {
    Cpu,
    Cuda(usize),
}

impl DeviceId {
    /// The `N` of `cuda:N`.
    pub fn gpu(self) -> Option<usize> {
        let Self::Cuda(index) = self else { return None };
        Some(index)
    }
}

impl From<DeviceId> for String {
    fn from(device: DeviceId) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for DeviceId {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| format!("`{name}` is not a device: write `cpu`, `cuda:0`, `cuda:1`, …"))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}
