//! The other run's checkpoint that a new run starts from.

use std::{fmt, fs};

use miette::miette;

use super::error::Result;
use crate::run::{Checkpoint, RunAt, RunFolder};
use crate::runtime::Start;

/// What `--from` or `--weights-from` asks for.
#[derive(Clone, Debug)]
pub struct RunOrigin {
    pub run: RunAt,
    pub taken: Taken,
}

/// What a new run takes of the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Taken {
    /// The weights, the step, the position in the data and the optimizer's state.
    Everything,
    Weights,
}

/// Fails unless the run in `folder`, if there is one, began from `origin`. A run with a checkpoint
/// of its own may also be carried on with no origin.
pub(super) fn require_same_origin(origin: Option<&RunOrigin>, folder: &RunFolder) -> Result<()> {
    let path = folder.path().display();
    let recorded = fs::read_to_string(folder.origin()).ok();
    let has_checkpoint = !folder.steps()?.is_empty();
    let real = |folder: &RunFolder| folder.path().canonicalize().ok();
    let refusal = match (origin, recorded) {
        // Going back within a run would overwrite what came after.
        (Some(origin), _) if real(folder).is_some() && real(folder) == real(&origin.run.folder) => {
            let option = origin.taken.option();
            let help =
                format!("`{option}` starts a new run: name its folder with `--out NEW_FOLDER`");
            miette!(help = help, "{path} cannot start from itself")
        }
        (Some(origin), recorded)
            if has_checkpoint && !origin.began(recorded.as_deref(), folder) =>
        {
            let help = "start a new run with `--out NEW_FOLDER`, or leave the option out to carry this one on";
            miette!(help = help, "{path} holds a run that did not begin with `{origin}`")
        }
        (None, Some(recorded)) if !has_checkpoint => {
            let help = "give that option again, or start a new run with `--out NEW_FOLDER`";
            miette!(help = help, "{path} began with `{recorded}`, and has no checkpoint of its own")
        }
        _ => return Ok(()),
    };
    Err(refusal.into())
}

impl RunOrigin {
    /// Whether this is what the run in `folder` began from, given what it has `recorded`.
    fn began(&self, recorded: Option<&str>, folder: &RunFolder) -> bool {
        match recorded {
            Some(recorded) => recorded == self.to_string(),
            // troupe 0.1.0 recorded no origin, but only a run with none logs step 1.
            None => self.taken == Taken::Everything && folder.first_logged_step() != Some(1),
        }
    }
}

/// The option, with only the last part of its path, so that both runs may move.
impl fmt::Display for RunOrigin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let path = self.run.folder.path();
        let name = path.file_name().unwrap_or(path.as_ref());
        write!(f, "{} {}", self.taken.option(), name.display())?;
        self.run.step.map_or(Ok(()), |step| write!(f, "@{step}"))
    }
}

impl Taken {
    pub(super) fn start_at(self, checkpoint: &Checkpoint) -> Result<Start> {
        match self {
            Self::Everything => Ok(Start::at(checkpoint)?),
            Self::Weights => Ok(Start::with_weights_of(checkpoint)),
        }
    }

    fn option(self) -> &'static str {
        match self {
            Self::Everything => "--from",
            Self::Weights => "--weights-from",
        }
    }
}
