//! NumPy's files.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::net::Net;
use crate::project::Project;

fn npy(kind: &str, order: char, shape: &str, values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let fortran = if order == 'F' { "True" } else { "False" };
    let header =
        format!("{{'descr': '{kind}', 'fortran_order': {fortran}, 'shape': ({shape}), }}\n");
    let start = [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..]].concat();
    start.into_iter().chain(header.bytes()).chain(values).collect()
}

fn npz(method: CompressionMethod, arrays: [(&str, &[u8]); 2]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, array) in arrays {
        zip.start_file(name, SimpleFileOptions::default().compression_method(method)).unwrap();
        zip.write_all(array).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn project() -> Project {
    let net = Net::of_x().layer("fc", "x = MatMul x w:3x2");
    Project::new(&net.file(), &[]).with(&["data.train=arrays"])
}

fn plain() -> Vec<u8> {
    npy("<f4", 'C', "2, 3", [1f32, 2., 3., 4., 5., 6.].into_iter().flat_map(f32::to_le_bytes))
}

#[test]
fn every_byte_order_layout_and_container_gives_the_same_rows() {
    let by_column = || [1f64, 4., 2., 5., 3., 6.].into_iter();
    let names = npy(">U2", 'C', "2,", "nob\0".chars().flat_map(|c| u32::from(c).to_be_bytes()));
    let project = project();
    for (x, y) in [
        (plain(), npy("|u1", 'C', "2,", [1, 0])),
        (npy("<f8", 'F', "2, 3", by_column().flat_map(f64::to_le_bytes)), names),
        (
            npy(">f8", 'F', "2, 3", by_column().flat_map(f64::to_be_bytes)),
            npy(">i2", 'F', "2,", [0, 1, 0, 0]),
        ),
    ] {
        project.write("arrays/X_train.npy", &x);
        project.write("arrays/train-y.npy", &y);
        project.write("a.npz", npz(CompressionMethod::Stored, [("x.npy", &x), ("y.npy", &y)]));
        project.write("b.npz", npz(CompressionMethod::Deflated, [("a.npy", &x), ("y.npy", &y)]));
        for files in ["data.train=arrays", "data.train=a.npz", "data.train=b.npz"] {
            assert_eq!(project.column(&[files], "x"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
            assert_eq!(project.column(&[files], "y"), [1.0, 0.0]);
        }
    }
}

#[test]
fn an_array_that_cannot_be_used_is_named() {
    let project = project();
    project.write("arrays/y.npy", npy("|u1", 'C', "2,", [1, 0]));
    let cases: [(Vec<u8>, &[&str]); 6] = [
        (plain()[..plain().len() - 1].into(), &["x.npy", "23 bytes"]),
        (b"x,y\n1,2\n".into(), &["x.npy", "not a whole NumPy file"]),
        (npy("|O", 'C', "2,", [0; 9]), &["x.npy", "pickle"]),
        (npy("<f4", 'C', "4000000000, 3", []), &["x.npy", "not a whole NumPy file"]),
        (npy("<f4", 'C', "1, 3", [0; 12]), &["`x` has 1 rows but `y` has 2"]),
        (npy("<f4", 'C', "2, 3", [0xff; 24]), &["row 0", "NaN in column `x`"]),
    ];
    for (content, words) in cases {
        project.write("arrays/x.npy", content);
        project.assert_refused(&[], words);
    }
}

#[test]
fn an_archive_that_says_it_expands_past_the_limit_is_refused_unread() {
    let mut archive = npz(CompressionMethod::Deflated, [("x.npy", &plain()), ("y.npy", &plain())]);
    let entry = archive.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    archive[entry + 24..][..4].copy_from_slice(&4_000_000_000u32.to_le_bytes());
    let project = project();
    project.write("a.npz", archive);
    project.assert_refused(&["data.train=a.npz"], &["a.npz", "expands to more than"]);
}
