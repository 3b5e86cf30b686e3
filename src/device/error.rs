//! Why a device failed.

use std::fmt;

use miette::Diagnostic;
use thiserror::Error;

pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

#[derive(Debug, Error, Diagnostic)]
#[error("{cause}")]
pub struct DeviceError {
    pub cause: String,
    /// What the user can do about it.
    #[help]
    pub advice: Option<String>,
}

impl DeviceError {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self { cause: cause.to_string(), advice: None }
    }
}
