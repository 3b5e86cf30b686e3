//! What a file's metadata tells of whether its content has changed.

use std::fs::Metadata;
use std::time::SystemTime;

/// The parts of a file's metadata that a write would change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp {
    length: u64,
    modified: Option<SystemTime>,
    inode: Inode,
}

/// The metadata that only Unix reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Inode {
    device: u64,
    number: u64,
    /// The time of the last change of any kind, in nanoseconds. No program can put it back.
    changed: i128,
    /// The mode, the owner, the group and the count of links. Setting one moves `changed` too.
    attributes: [u64; 4],
}

impl FileStamp {
    pub fn new(metadata: &Metadata) -> Self {
        #[cfg(not(unix))]
        let inode = Inode::default();
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            let [mode, owner, group] = [metadata.mode(), metadata.uid(), metadata.gid()];
            Inode {
                device: metadata.dev(),
                number: metadata.ino(),
                changed: i128::from(metadata.ctime()) * 1_000_000_000
                    + i128::from(metadata.ctime_nsec()),
                attributes: [mode.into(), owner.into(), group.into(), metadata.nlink()],
            }
        };
        Self { length: metadata.len(), modified: metadata.modified().ok(), inode }
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.inode.device == other.inode.device && self.inode.number == other.inode.number
    }

    /// Whether the file's length or its time of modification shows a write.
    pub fn is_modified_since(&self, earlier: &Self) -> bool {
        self.length != earlier.length || self.modified != earlier.modified
    }

    /// Whether the file has been written, even if its time of modification was then put back, as
    /// `cp -p` does. A rename looks like such a write, so use this only for a file that has kept
    /// its name.
    pub fn is_written_since(&self, earlier: &Self) -> bool {
        let is_unexplained = self.inode.changed != earlier.inode.changed
            && self.inode.attributes == earlier.inode.attributes;
        self.is_modified_since(earlier) || is_unexplained
    }
}
