//! Finds the images in a folder that has a folder for each class.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::decode::FORMATS;
use crate::data::error::DataError;
use crate::data::files::{FolderContents, has_extension, is_image, is_split_word};

/// How deep a class's folders may go. Links may make a loop of folders.
const DEEPEST: usize = 16;

/// The extensions of images that troupe cannot decode. They are refused, since skipping them like
/// other files would lose data unseen.
const UNREAD: [&str; 9] = ["heic", "heif", "avif", "jxl", "jp2", "ppm", "pgm", "dng", "dcm"];

#[derive(Default)]
pub struct ImageListing {
    /// Each image and its class, in torchvision's order.
    pub images: Vec<(PathBuf, String)>,
    /// For each entry, how many images the earlier ones have.
    pub starts: Vec<usize>,
    /// The other files that lie among them, hidden ones aside.
    pub other_files: Vec<PathBuf>,
    /// The real paths of folders that are not entered.
    excluded: Vec<PathBuf>,
}

impl ImageListing {
    /// Lists the images of `entries`, each of which is a folder of classes, or an image whose own
    /// folder is its class. The `excluded` folders are left out where they lie within another.
    /// Unless the data `is_settled`, a folder whose name makes it a split of the data is refused.
    pub fn of(
        entries: &[PathBuf],
        excluded: &[PathBuf],
        is_settled: bool,
    ) -> Result<Self, DataError> {
        let excluded = excluded.iter().filter(|path| !is_image(path)).cloned().collect();
        let mut listing = Self { excluded, ..Self::default() };
        for entry in entries {
            listing.starts.push(listing.images.len());
            if entry.is_dir() {
                listing.add_classes(entry, is_settled)?;
            } else {
                let class = class_name(entry.parent().unwrap_or(entry))?;
                listing.images.push((entry.clone(), class));
            }
        }
        Ok(listing)
    }

    fn add_classes(&mut self, root: &Path, is_settled: bool) -> Result<(), DataError> {
        let FolderContents { folders, files } = self.contents(root)?;
        if let Some(loose) = files.iter().find(|file| is_image(file)) {
            let advice = "move it into its class's folder, or out of the data";
            return Err(DataError::at(loose.display(), "the image has no class", advice));
        }
        let classes = folders.iter().map(|x| class_name(x)).collect::<Result<Vec<_>, _>>()?;
        let are_all_splits = classes.len() > 1 && classes.iter().all(|x| is_split_word(x));
        for (folder, class) in folders.iter().zip(&classes) {
            let first = self.images.len();
            self.walk(folder, class, 0)?;
            let own = &self.images[first..];
            // `train` may be a class of vehicle, as long as its folder holds the images itself.
            let is_nested = own.iter().all(|(image, _)| image.parent() != Some(folder));
            if is_settled || own.is_empty() {
                continue;
            }
            if are_all_splits || (is_nested && is_split_word(class)) {
                return Err(DataError::at(
                    folder.display(),
                    "it seems to be a split of the data, and not a class",
                    "name the folder of classes to train on in `data.train`, and the one to \
                     evaluate on in `data.eval`",
                ));
            }
        }
        Ok(())
    }

    fn contents(&self, folder: &Path) -> Result<FolderContents, DataError> {
        let mut contents = FolderContents::of(folder)?;
        let is_excluded = |real: PathBuf| self.excluded.contains(&real);
        contents.folders.retain(|inner| !inner.canonicalize().is_ok_and(is_excluded));
        Ok(contents)
    }

    fn walk(&mut self, folder: &Path, class: &str, depth: usize) -> Result<(), DataError> {
        if depth > DEEPEST {
            let what = format!("it lies more than {DEEPEST} folders deep");
            return Err(DataError::at(folder.display(), what, "look for a link that makes a loop"));
        }
        let FolderContents { folders, files } = self.contents(folder)?;
        for file in files {
            if is_image(&file) {
                self.images.push((file, class.into()));
            } else if has_extension(&file, &UNREAD) {
                let what = "troupe does not read this kind of image";
                return Err(DataError::at(file.display(), what, FORMATS));
            } else {
                self.other_files.push(file);
            }
        }
        folders.iter().try_for_each(|inner| self.walk(inner, class, depth + 1))
    }
}

fn class_name(folder: &Path) -> Result<String, DataError> {
    let name = folder.file_name().and_then(OsStr::to_str);
    name.map(String::from).ok_or_else(|| DataError::PathNotUnicode(folder.into()))
}
