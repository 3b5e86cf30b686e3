//! Image folders. `tests/interop/test_data.py` compares them with Pillow and torchvision.

use std::io::Cursor;

use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat, Luma, Rgb, RgbImage};
use troupe::data::AugmentationSeed;

use crate::data_files::failure_after;
use crate::learn::assert_close;
use crate::net::Net;
use crate::project::Project;

const PLAIN: &str = "data.image={ size = [1, 2], mean = [0], std = [1] }";

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn noise(seed: u32) -> RgbImage {
    RgbImage::from_fn(9 + seed, 12, |x, y| Rgb([7, 31, 83].map(|k| (k * (x * y + x + seed)) as u8)))
}

/// Two classes, for a model that takes so many `values` in any shape.
fn empty(values: usize) -> Project {
    let layers = format!("x = Flatten x; x = MatMul x w:{values}x4");
    let net = Net::of_x().layer("a", &layers).layer("b", "x = Tanh x; x = MatMul x w:4x2");
    Project::new(&net.file(), &[]).with(&["data.train=photos", "data.classes=['cat', 'dog']"])
}

fn project() -> Project {
    let project = empty(48);
    for seed in 0..6 {
        let name = format!("photos/{}/{seed}.png", ["dog", "cat/old"][seed as usize % 2]);
        project.write(&name, encoded(noise(seed), ImageFormat::Png));
    }
    project.with(&["data.image={ size = 4, crop = true, flip = true }"])
}

#[test]
fn any_colour_type_is_read_upright_and_resized_as_pillow_does() {
    let grey = GrayImage::from_fn(4, 1, |x, _| Luma([[0, 70, 140, 210][x as usize]]));
    let deep = ImageBuffer::from_fn(4, 1, |x, y| Luma([u16::from(grey[(x, y)][0]) * 257]));
    let mut turned = Vec::new();
    let mut encoder = image::codecs::png::PngEncoder::new(&mut turned);
    // Orientation 6: it is shown turned clockwise.
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    image::ImageEncoder::set_exif_metadata(&mut encoder, exif.into()).unwrap();
    image::imageops::rotate270(&grey).write_with_encoder(encoder).unwrap();

    let project = empty(2);
    for file in [
        encoded(grey.clone(), ImageFormat::Png),
        encoded(DynamicImage::from(grey).into_rgba8(), ImageFormat::Bmp),
        encoded(deep, ImageFormat::Png),
        turned,
    ] {
        project.write("photos/dog/a.JPG", file);
        let bytes = project.column(&[PLAIN], "x").into_iter().map(|x| (x * 255.0).round());
        // Each is a mean of three, with the weights 3, 3 and 1 from the edge inwards.
        assert_eq!(Vec::from_iter(bytes), [50.0, 160.0]);
    }
}

#[test]
fn classes_are_the_sorted_folders_and_strays_are_passed_over() {
    let project = project();
    let job = project.read("job.toml").replace("classes = [\"cat\", \"dog\"]\n", "");
    assert!(!job.contains("classes"));
    project.write("job.toml", job);
    for stray in [".DS_Store", "LICENSE.txt", "dog/Thumbs.db", "dog/._0.png", "__MACOSX/._dog"] {
        project.write(&format!("photos/{stray}"), "stray");
    }
    assert_eq!(project.column(&[], "labels"), [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    let trained = project.troupe("train job.toml --out run", &[]);
    assert!(trained.stderr.contains("6 images in 2 class(es), and 1 other file left out"));
    assert!(project.has_metadata("run/model.onnx", "troupe.classes", r#"["cat","dog"]"#));
}

#[test]
fn neither_the_split_nor_a_resume_changes_the_crops() {
    let project = project().with(&["train.steps=4", "data.shuffle=true", "data.eval=0.3"]);
    project.troupe("train job.toml --out whole", &["train.micro_batch_size=4"]);
    project.troupe("train job.toml --out parts --stop-after 2", &["train.micro_batch_size=1"]);
    project
        .troupe("train job.toml --out parts", &["train.micro_batch_size=3", "pipeline.stages=2"]);
    for log in ["metrics.jsonl", "eval.jsonl"] {
        let [whole, parts] = ["whole", "parts"].map(|run| project.log(&format!("{run}/{log}")));
        assert_eq!(whole.len(), parts.len());
        for (whole, parts) in whole.iter().zip(parts) {
            assert_close(parts["loss"].as_f64().unwrap(), whole["loss"].as_f64().unwrap());
        }
    }
    // With weights that stay as they are and the same rows, only chance tells two steps apart.
    let learned = project.learn(&["optimizer.lr=0", "data.shuffle=false"]);
    assert_ne!(learned.steps[0].loss, learned.steps[1].loss);
    let draw = |first_row| {
        learned
            .setup
            .problem
            .training
            .gather("x", &[0], Some(AugmentationSeed { key: 1, first_row }))
            .unwrap()
    };
    assert_ne!(draw(0), draw(1));
}

#[test]
fn an_image_that_cannot_be_read_is_named_before_the_first_step() {
    let formats = [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Bmp];
    let [jpeg, png, bmp] = formats.map(|format| encoded(noise(40), format));
    for (name, content, why) in [
        ("dog/z.jpg", &jpeg[..jpeg.len() - 40], "cut short"),
        ("dog/z.png", &png[..png.len() / 2], "cut short"),
        ("dog/z.bmp", &bmp[..bmp.len() / 2], "cannot read the image"),
        ("dog/z.jpg", b"", "no known format"),
        ("dog/z.heic", b"", "this kind of image"),
        ("z.png", &png, "has no class"),
        ("emu/z.png", &png, "`emu` is not a class"),
    ] {
        let project = project();
        project.write(&format!("photos/{name}"), content);
        project.assert_refused(&[], &[name, why]);
    }
    let project = project();
    project.assert_refused(&["data.image.mean=[124, 116, 104]"], &["`data.image`", "0 to 1"]);
    project.write("photos/train/cat/a.png", png);
    project.assert_refused(&[], &["photos/train", "a split of the data"]);
}

#[test]
fn an_image_that_goes_missing_fails_the_step_that_needs_it() {
    let project = project();
    let setup = project.setup(&["data.shuffle=false"]).unwrap();
    std::fs::remove_file(project.path("photos/dog/4.png")).unwrap();
    let metrics = troupe::observe::Metrics::unobserved(&setup.plan);
    let trainer = troupe::train::Engine::start(setup, Default::default(), &metrics.unwrap());
    let trainer = trainer.unwrap();
    trainer.steps(1).unwrap();
    assert!(trainer.steps(1).unwrap_err().to_string().contains("dog/4.png"));
}

#[test]
fn an_image_that_is_replaced_is_named_and_not_read() {
    let project = project();
    let setup = project.setup(&["data.shuffle=false"]).unwrap();
    project.write("photos/dog/4.png", encoded(noise(9), ImageFormat::Png));
    let error = setup.problem.training.gather("x", &[5], None).unwrap_err();
    assert!(error.to_string().contains("dog/4.png has changed"), "{error}");
}

#[test]
fn an_image_that_is_replaced_stops_the_run_with_a_checkpoint() {
    let project = project();
    let said = failure_after(&project, || {
        project.write("other.png", encoded(noise(9), ImageFormat::Png));
        std::fs::rename(project.path("other.png"), project.path("photos/dog/4.png")).unwrap();
    });
    assert!(said.contains("dog/4.png has changed"), "{said}");
}

#[test]
fn an_image_of_196_megapixels_is_refused_by_its_header() {
    let mut bmp = encoded(noise(0), ImageFormat::Bmp);
    bmp[18..26].copy_from_slice([14_000u32.to_le_bytes(); 2].as_flattened());
    let project = project();
    project.write("photos/dog/z.bmp", bmp);
    project.assert_refused(&[], &["z.bmp", "14000 × 14000"]);
}

#[test]
fn an_evaluation_folder_among_the_classes_and_copies_of_its_images_are_left_out() {
    let project = project();
    project.write("photos/val/cat/a.png", encoded(noise(7), ImageFormat::Png));
    project.write("photos/val/dog/b.png", encoded(noise(4), ImageFormat::Png));
    project.assert_refused(&[], &["photos/val", "a split of the data"]);
    assert_eq!(project.column(&["data.eval=photos/val"], "labels"), [0.0, 0.0, 0.0, 1.0, 1.0]);
}
