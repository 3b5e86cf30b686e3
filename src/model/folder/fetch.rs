//! Fetches a whole model from the hub: its side files, and the weights that its index lists.

use super::error::{FolderError, Result};
use super::weights::{INDEX, PICKLES, SINGLE, shards};
use crate::hub::{Download, Hub, Snapshot};
use crate::model::families::{self, Config};

/// As [`Hub::snapshot`], with the model's weights.
pub fn fetch(hub: &Hub, model: &str, revision: &str) -> Result<Snapshot> {
    hub.snapshot_with(model, revision, |download, config| {
        // A model that would be refused is not worth its gigabytes.
        families::architecture(&Config::read(config)?)?;
        fetch_weights(download, model)
    })
}

fn fetch_weights(download: &mut Download, model: &str) -> Result<()> {
    if download.get(SINGLE)?.is_some() {
        return Ok(());
    }
    if let Some(index) = download.get(INDEX)? {
        for shard in shards(&index)? {
            download.require(&shard)?;
        }
        return Ok(());
    }
    if let Some(file) = PICKLES.into_iter().find(|file| download.is_listed(file)) {
        return Err(FolderError::Pickle { model: model.into(), file });
    }
    download.require_online(SINGLE)?;
    Err(FolderError::NoWeights { model: model.into() })
}
