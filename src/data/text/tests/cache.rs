//! Tokenising once.

use std::collections::BTreeMap;
use std::thread;

use super::*;
use crate::data::text::cache::{TokenCache, stamp};
use crate::data::text::prepare;
use crate::data::text::shard::ShardToken;

/// The stamp of each file in the cache.
fn entries(fixture: &Fixture) -> BTreeMap<PathBuf, u128> {
    let paths = fs::read_dir(fixture.path("cache")).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), stamp(&path).unwrap())).collect()
}

/// Each shard's tokens, where a shard holds about two short rows.
fn small_shards(fixture: &Fixture) -> Result<Vec<Vec<ShardToken>>, DataError> {
    let cache = TokenCache::new(Some(&fixture.path("cache")))?;
    let shards =
        prepare::shards(&[fixture.path("a.jsonl")], &fixture.codec(""), &cache, 150)?.shards;
    Ok(shards.iter().map(|shard| (0..shard.tokens()).map(|at| shard.token(at)).collect()).collect())
}

#[test]
fn a_filled_cache_is_only_read() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", [chat(&["a", "b"])]);
    let first = (fixture.documents("a.jsonl", ""), entries(&fixture));
    // Reading the data again would write its index again.
    assert_eq!((fixture.documents("a.jsonl", ""), entries(&fixture)), first);
}

#[test]
fn a_change_to_the_data_the_tokenizer_the_template_or_its_date_is_noticed() {
    let fixture = Fixture::new();
    fixture.configure(json!("{{ strftime_now('%Y') }}{{ messages[1].content }}{{ eos_token }}"));
    fixture.write_rows("a.jsonl", [chat(&["a", " y"])]);
    let ids = |more| column(&fixture.rows("a.jsonl", more, 16).unwrap(), "input_ids", 0);
    let mut seen = vec![ids("date = 2001-01-01"), ids("date = '2002-01-01'")];

    let tokenizer = fs::read_to_string(fixture.path("tokenizer.json")).unwrap();
    fixture.write("tokenizer.json", tokenizer.replace("[\"Ġ y\"]", "[]"));
    seen.push(ids("date = 2002-01-01"));
    fixture.configure(json!("!{{ messages[1].content }}"));
    seen.push(ids(""));
    // Of the same size and with the same time of modification.
    let modified = fs::metadata(fixture.path("a.jsonl")).unwrap().modified().unwrap();
    fixture.write_rows("a.jsonl", [chat(&["a", " z"])]);
    if cfg!(unix) {
        let file = fs::File::options().write(true).open(fixture.path("a.jsonl")).unwrap();
        file.set_modified(modified).unwrap();
    }
    seen.push(ids(""));
    assert!(seen.windows(2).all(|pair| pair[0] != pair[1]), "{seen:?}");
}

#[test]
fn work_that_was_cut_short_keeps_its_finished_shards() {
    let (fixture, clean) = (Fixture::new(), Fixture::new());
    fixture.write_rows("a.jsonl", texts(3..12).chain([json!("broken")]));
    assert!(small_shards(&fixture).is_err());
    let finished = entries(&fixture);
    assert_eq!(finished.len(), 4);
    fixture.write_rows("a.jsonl", texts(3..20));
    clean.write_rows("a.jsonl", texts(3..20));
    assert_eq!(small_shards(&fixture).unwrap(), small_shards(&clean).unwrap());
    assert_eq!(entries(&fixture).len(), entries(&clean).len());
    assert!(finished.iter().all(|(path, stamp)| entries(&fixture)[path] == *stamp));
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", [chat(&["a", "b"]), chat(&["c", "d"])]);
    let sound = fixture.documents("a.jsonl", "");
    let damages: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() - 20),
        |bytes| bytes[16..64].fill(0xff),
        |bytes| bytes.iter_mut().rev().take(24).for_each(|byte| *byte ^= 1),
    ];
    for (path, damage) in entries(&fixture).keys().flat_map(|path| damages.map(|it| (path, it))) {
        let mut bytes = fs::read(path).unwrap();
        damage(&mut bytes);
        fixture.write(path, bytes);
        assert_eq!(fixture.documents("a.jsonl", ""), sound);
    }
}

#[test]
fn several_at_once_fill_one_cache() {
    let (fixture, alone) = (Fixture::new(), Fixture::new());
    fixture.write_rows("a.jsonl", texts(3..30));
    alone.write_rows("a.jsonl", texts(3..30));
    let expected = small_shards(&alone).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(small_shards(&fixture).unwrap(), expected));
        }
    });
    assert_eq!(entries(&fixture).len(), entries(&alone).len());
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", texts([3]));
    fixture.write("cache", "");
    fixture.assert_refused(fixture.corpus("a.jsonl", ""), &["cannot write", "`data.cache`"]);
}
