//! What reading a job's files works out, where its `[data]` table leaves that open.

use super::settings::{ImageSettings, Settings};

/// Data that has been read, with what the reading has settled.
pub struct Opened<T> {
    pub data: T,
    pub inferred: Inferred,
}

/// Values for the [`Settings`] of the same names. `None` leaves a key as it is.
#[derive(Default)]
pub struct Inferred {
    pub features: Option<Vec<String>>,
    pub classes: Option<Vec<String>>,
    pub image: Option<ImageSettings>,
}

impl<T> Opened<T> {
    pub(super) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Opened<U> {
        Opened { data: convert(self.data), inferred: self.inferred }
    }
}

impl Settings {
    pub fn with_inferred(&self, Inferred { features, classes, image }: Inferred) -> Self {
        let own = self.clone();
        Self {
            features: features.or(own.features),
            classes: classes.or(own.classes),
            image: image.or(own.image),
            ..own
        }
    }
}
