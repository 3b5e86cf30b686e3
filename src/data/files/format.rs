//! The kinds of data file, as their names tell them.

use std::path::{Path, PathBuf};

use crate::data::error::DataError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    Npy,
    Npz,
    /// An image, or a folder with a folder of them for each class.
    Images,
    /// Token ids, and nothing else.
    Tokens,
    Plain,
    Json,
    /// CSV or TSV, with the separator that the file's name suggests.
    Table(u8),
    Parquet,
}

impl Format {
    /// The format of a resolved entry. Such an entry is a folder only if it holds images.
    pub fn of(path: &Path) -> Option<Self> {
        if path.is_dir() { Some(Self::Images) } else { Self::by_name(path) }
    }

    pub fn by_name(path: &Path) -> Option<Self> {
        let is_compressed = Compression::of(path).is_some();
        let name = if is_compressed { Path::new(path.file_stem()?) } else { path };
        match (name.extension()?.to_ascii_lowercase().to_str()?, is_compressed) {
            ("safetensors", false) => Some(Self::Safetensors),
            ("npy", false) => Some(Self::Npy),
            ("npz", false) => Some(Self::Npz),
            ("jpg" | "jpeg" | "jpe" | "jfif", false)
            | ("png" | "webp" | "bmp" | "gif" | "tif" | "tiff", false) => Some(Self::Images),
            ("bin", false) => Some(Self::Tokens),
            ("parquet", false) => Some(Self::Parquet),
            ("txt" | "text", _) => Some(Self::Plain),
            ("json" | "jsonl" | "ndjson", _) => Some(Self::Json),
            ("csv", _) => Some(Self::Table(b',')),
            ("tsv", _) => Some(Self::Table(b'\t')),
            _ => None,
        }
    }

    /// The first file's format, if all the `files` can be read together. Only text and tables may
    /// mix formats.
    pub fn shared_by(files: &[PathBuf]) -> Result<Self, DataError> {
        let of = |path: &PathBuf| Self::of(path).ok_or_else(|| DataError::Format(path.clone()));
        let first = of(&files[0])?;
        for file in files {
            let format = of(file)?;
            if format != first && !(format.needs_tokenizer() && first.needs_tokenizer()) {
                return Err(DataError::MixedFormats(files[0].clone(), file.clone()));
            }
        }
        Ok(first)
    }

    pub fn needs_tokenizer(self) -> bool {
        self == Self::Plain || self.has_rows()
    }

    /// Whether the format holds rows of named cells, which may be text or a table.
    pub fn has_rows(self) -> bool {
        matches!(self, Self::Json | Self::Table(_) | Self::Parquet)
    }

    pub fn has_arrays(self) -> bool {
        matches!(self, Self::Safetensors | Self::Npy | Self::Npz)
    }
}

/// Whether the name of `file` is that of an image.
pub fn is_image(file: &Path) -> bool {
    Format::by_name(file) == Some(Format::Images)
}

/// How a file of text is compressed.
#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    Gzip,
    Zstandard,
}

impl Compression {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "gz" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstandard),
            _ => None,
        }
    }
}
