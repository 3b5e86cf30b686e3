//! The crate has no import cycles, at any level:
//!
//! - A top-level module uses only those that `src/lib.rs` declares above it, even in its tests.
//! - The files and sub-folders of a folder form no cycle. A name that is imported through a
//!   re-export counts as a use of the file that defines it. Unit tests are left out. So is the
//!   folder's own `mod.rs`, which declares all its parts; one level up, it counts with its folder.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

#[test]
fn a_module_uses_only_those_above_it() {
    let sources = read_sources();
    let lines = sources["lib.rs"].lines();
    let declared = lines.filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod "));
    let order: Vec<_> = declared.map(|rest| rest.trim_end_matches(';')).collect();
    let mut upward = Vec::new();
    for (rank, module) in order.iter().enumerate() {
        let is_in_module = |file: &str| file.split(['/', '.']).next() == Some(module);
        let files: Vec<_> = sources.iter().filter(|(file, _)| is_in_module(file)).collect();
        assert!(!files.is_empty(), "`{module}` has no source");
        for (file, source) in files {
            let used = top_level_modules_used(source).into_iter();
            let below = used.filter(|name| order[rank + 1..].contains(name));
            upward.extend(below.map(|name| format!("src/{file} uses `{name}`")));
        }
    }
    assert!(order.len() > 1 && upward.is_empty(), "{upward:#?}");
}

#[test]
fn no_folder_has_an_import_cycle() {
    let cycles = cycles(&read_sources());
    assert!(cycles.is_empty(), "import cycles:\n{}", cycles.join("\n"));
}

#[test]
fn every_form_of_path_is_seen() {
    let source = "use crate::{a::X,\n b};\n// crate::c\nfn f() { crate::d::g() }";
    assert_eq!(top_level_modules_used(source), ["a", "b", "d"]);
}

/// The cycles in a folder `top` in which `a.rs` uses `b.rs`, and `b.rs` has this source.
fn planted_cycles(b: &str) -> Vec<String> {
    let files = [
        ("lib.rs", "mod top;"),
        ("top/mod.rs", "mod a; mod b; mod sub; pub use a::{A, A as Alias}; pub struct Top(b::B);"),
        ("top/a.rs", "use super::b::B; pub struct A;"),
        ("top/b.rs", b),
        ("top/sub/mod.rs", "mod c; pub use c::*;"),
        ("top/sub/c.rs", "pub struct C(crate::top::A);"),
    ];
    cycles(&files.map(|(file, source)| (file.into(), source.into())).into())
}

#[test]
fn a_planted_cycle_is_found_in_any_form() {
    let direct =
        ["use super::a::A;", "fn f() { use super::{a::{self}}; }", "type B = super::a::A;"];
    let re_exported = [
        "use super::A;",
        "use crate::top::Alias;",
        "use crate::top; fn f() { top::A::new() }",
        "use super::*; type B = A;",
        "mod inline { use super::super::A; }",
        "#[cfg(test)] mod tests {} const QUOTE: char = '\"'; fn f<'a>(_: &'a super::A) {}",
    ];
    for b in direct.into_iter().chain(re_exported) {
        let found = planted_cycles(b);
        assert!(found.len() == 1 && found[0].starts_with("src/top: a uses b (B), b uses a"), "{b}");
    }
}

#[test]
fn a_planted_cycle_is_found_through_a_sub_folder() {
    let cycle = "src/top: a uses b (B), b uses sub (C), sub uses a (A)";
    assert_eq!(planted_cycles("use super::sub::C;"), [cycle]);
}

#[test]
fn comments_strings_tests_and_mod_rs_make_no_cycle() {
    for b in [
        "/// [`super::A`]\n/* super::A */ struct B;",
        r##"const TEXT: [&str; 2] = ["\" super::A", r#"" super::A"#];"##,
        "#[cfg(test)] mod tests { use crate::top::A; }",
        "#[cfg(all(test, unix))] fn f<X, Y>(_: super::A) {}",
        "use super::Top;",
    ] {
        assert_eq!(planted_cycles(b), [""; 0], "{b}");
    }
}

/// The text of each Rust file, by its path within `src/`.
type Sources = BTreeMap<String, String>;

fn read_sources() -> Sources {
    let mut sources = Sources::new();
    let mut pending = vec![Path::new("src").to_owned()];
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let names: Vec<_> = path.iter().skip(1).map(|name| name.to_str().unwrap()).collect();
            sources.insert(names.join("/"), fs::read_to_string(&path).unwrap());
        }
    }
    sources
}

/// The first name of each path from the crate's root, as in `crate::a::b` and `crate::{a, b::c}`.
fn top_level_modules_used(source: &str) -> Vec<&str> {
    let mut tokens = tokenize(source);
    let mut paths = Vec::new();
    while let Some(&token) = tokens.front() {
        if token == "crate" {
            paths.extend(take_tree(&mut tokens, Vec::new()));
        } else {
            tokens.pop_front();
        }
    }
    paths.iter().filter_map(|import| import.path.get(1).copied()).collect()
}

// Tokens.

/// Words, `::` and single marks. Comments, and string and character literals, are left out.
type Tokens<'s> = VecDeque<&'s str>;

fn tokenize(source: &str) -> Tokens<'_> {
    let mut tokens = Tokens::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        let length = comment_or_literal_length(rest).unwrap_or_else(|| {
            let length = match rest.find(|letter| !is_in_word(letter)).unwrap_or(rest.len()) {
                0 if rest.starts_with("::") => 2,
                0 => first.len_utf8(),
                word_length => word_length,
            };
            tokens.push_back(&rest[..length]);
            length
        });
        rest = rest[length..].trim_start();
    }
    tokens
}

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The length in bytes of the comment or literal that `text` starts with, if it starts with one.
fn comment_or_literal_length(text: &str) -> Option<usize> {
    let through = |end: &str, from: usize| Some(from + text[from..].find(end)? + end.len());
    if text.starts_with("//") {
        through("\n", 2).or(Some(text.len()))
    } else if text.starts_with("/*") {
        through("*/", 2)
    } else if text.starts_with('"') {
        let mut bytes = text.bytes().enumerate().skip(1);
        loop {
            match bytes.next()? {
                (_, b'\\') => _ = bytes.next(),
                (at, b'"') => return Some(at + 1),
                _ => {}
            }
        }
    } else if text.starts_with("'\\") {
        through("'", 3)
    } else if text.starts_with('\'') {
        // A lifetime has no closing quote.
        text.char_indices().nth(2).filter(|&(_, letter)| letter == '\'').map(|(at, _)| at + 1)
    } else {
        let raw = ["r", "br", "cr"].iter().find_map(|prefix| text.strip_prefix(prefix))?;
        let hashes = &raw[..raw.find(|letter| letter != '#')?];
        let content = raw[hashes.len()..].strip_prefix('"')?;
        through(&format!("\"{hashes}"), text.len() - content.len())
    }
}

/// Removes `expected` from the front of `tokens`, if it is there.
fn take(tokens: &mut Tokens, expected: &[&str]) -> bool {
    let is_there = tokens.iter().take(expected.len()).eq(expected);
    if is_there {
        tokens.drain(..expected.len());
    }
    is_there
}

/// Removes `#[cfg(test)]` or `#[cfg(all(test, …))]` from the front of `tokens`, if it is there.
fn take_test_attribute(tokens: &mut Tokens) -> bool {
    let is_there = take(tokens, &["#", "[", "cfg", "(", "test"])
        || take(tokens, &["#", "[", "cfg", "(", "all", "(", "test"]);
    while is_there && tokens.pop_front().is_some_and(|token| token != "]") {}
    is_there
}

/// Removes the tokens of one item or statement, through its `;` or its closing brace.
fn take_item<'s>(tokens: &mut Tokens<'s>) -> Tokens<'s> {
    let mut depth = 0;
    let last = tokens.iter().position(|&token| {
        match token {
            "{" | "(" | "[" => depth += 1,
            "}" | ")" | "]" => depth -= 1,
            _ => {}
        }
        depth <= 0 && matches!(token, ";" | "}")
    });
    tokens.drain(..=last.expect("an item ends")).collect()
}

// Modules.

/// The names in a path, such as `["super", "a", "A"]`. A module is known by its path from the
/// crate's root, without `crate`.
type Names<'s> = Vec<&'s str>;

struct Import<'s> {
    /// The name that the import binds, or `*` for a glob.
    name: &'s str,
    path: Names<'s>,
}

/// Removes a path, or a `use` tree such as `a::{self, b::*, C as D}`, and returns its leaves.
fn take_tree<'s>(tokens: &mut Tokens<'s>, mut path: Names<'s>) -> Vec<Import<'s>> {
    if take(tokens, &["{"]) {
        let mut imports = Vec::new();
        while !take(tokens, &["}"]) {
            imports.extend(take_tree(tokens, path.clone()));
            take(tokens, &[","]);
        }
        return imports;
    }
    match tokens.pop_front().expect("a path ends") {
        "*" => return vec![Import { name: "*", path }],
        "self" if !path.is_empty() => {}
        name => path.push(name),
    }
    if take(tokens, &["::"]) {
        return take_tree(tokens, path);
    }
    let alias = if take(tokens, &["as"]) { tokens.pop_front() } else { None };
    vec![Import { name: alias.unwrap_or(path[path.len() - 1]), path }]
}

#[derive(Default)]
struct Module<'s> {
    imports: Vec<Import<'s>>,
    /// The names of the items that the module defines.
    items: BTreeSet<&'s str>,
    /// Every path that the module mentions, in an import or in its code.
    paths: BTreeSet<Names<'s>>,
}

/// What a path leads to: an item of a module, or with no `item` the module itself.
struct Target<'s> {
    module: Names<'s>,
    item: Option<&'s str>,
}

/// The crate's modules, without their unit tests.
struct Crate<'s> {
    sources: &'s Sources,
    modules: BTreeMap<Names<'s>, Module<'s>>,
}

impl<'s> Crate<'s> {
    fn parse(sources: &'s Sources) -> Self {
        let mut parsed = Self { sources, modules: BTreeMap::new() };
        parsed.add_module(Vec::new(), tokenize(&sources["lib.rs"]));
        parsed
    }

    /// Adds the module that has these tokens, and all the modules that it declares.
    fn add_module(&mut self, path: Names<'s>, mut tokens: Tokens<'s>) {
        const ITEMS: [&str; 7] = ["fn", "struct", "enum", "trait", "type", "const", "static"];
        let mut module = Module::default();
        while let Some(&token) = tokens.front() {
            if take_test_attribute(&mut tokens) {
                take_item(&mut tokens);
            } else if take(&mut tokens, &["mod"]) {
                let item = take_item(&mut tokens);
                let child = [&path[..], &[item[0]]].concat();
                let body = if item[1] == ";" { self.tokens_of(&child) } else { item };
                self.add_module(child, body);
            } else if take(&mut tokens, &["use"]) {
                let imports = take_tree(&mut tokens, Vec::new());
                module.paths.extend(imports.iter().map(|import| import.path.clone()));
                module.imports.extend(imports);
            } else if token.starts_with(is_in_word) {
                let mut names = Vec::from_iter(tokens.pop_front());
                while take(&mut tokens, &["::"]) {
                    names.extend(tokens.pop_front_if(|next| next.starts_with(is_in_word)));
                }
                module.paths.insert(names);
                module.items.extend(tokens.front().filter(|_| ITEMS.contains(&token)));
            } else {
                tokens.pop_front();
            }
        }
        self.modules.insert(path, module);
    }

    fn tokens_of(&self, module: &[&str]) -> Tokens<'s> {
        let stem = module.join("/");
        let files = [format!("{stem}.rs"), format!("{stem}/mod.rs")];
        let source = files.iter().find_map(|file| self.sources.get(file));
        tokenize(source.unwrap_or_else(|| panic!("`{stem}` has no source")))
    }

    /// Follows `path` from the module `from`, through any imports and re-exports. A name that a
    /// module neither declares nor imports, such as another crate's or one that a macro defines,
    /// counts as that module's own.
    fn resolve(&self, from: &[&'s str], path: &[&'s str], hops: usize) -> Option<Target<'s>> {
        // Globs may import each other, and `use glob::glob` seems to import itself.
        const MOST_HOPS: usize = 8;
        let Some((&name, rest)) = path.split_first() else {
            return Some(Target { module: from.into(), item: None });
        };
        let module = self.modules.get(from).filter(|_| hops < MOST_HOPS)?;
        let through = |import: &Import<'s>, rest: &[&'s str]| {
            self.resolve(from, &[&import.path[..], rest].concat(), hops + 1)
        };
        let child = [from, &[name]].concat();
        let import = module.imports.iter().find(|import| import.name == name);
        // A module may share its name with a function that is re-exported from it.
        let is_child = self.modules.contains_key(&child) && (import.is_none() || !rest.is_empty());
        match (name, import) {
            ("crate", _) => self.resolve(&[], rest, hops),
            ("self", _) => self.resolve(from, rest, hops),
            ("super", _) => self.resolve(from.split_last()?.1, rest, hops),
            _ if is_child => self.resolve(&child, rest, hops),
            (_, Some(import)) => through(import, rest),
            _ => {
                let globs = module.imports.iter().filter(|import| import.name == "*");
                // A glob's own path is not looked for in globs, which would branch at every hop.
                let starts_a_glob = globs.clone().any(|glob| glob.path[0] == name);
                let globs = globs.filter(|_| !starts_a_glob && !module.items.contains(name));
                let mut candidates = globs.filter_map(|glob| through(glob, path));
                let here = Target { module: from.into(), item: Some(name) };
                Some(candidates.find(|target| self.defines(target)).unwrap_or(here))
            }
        }
    }

    fn defines(&self, target: &Target) -> bool {
        target.item.is_none_or(|item| self.modules[&target.module].items.contains(item))
    }
}

// Cycles.

/// The uses among one folder's parts: for each part, the parts that it uses, and which items.
type Uses<'s> = BTreeMap<&'s str, BTreeMap<&'s str, BTreeSet<&'s str>>>;

/// A line for each of the shortest cycles, such as `src/top: a uses b (B), b uses a (A)`.
fn cycles(sources: &Sources) -> Vec<String> {
    let mut lines = Vec::new();
    for (folder, uses) in uses_by_folder(&Crate::parse(sources)) {
        let mut reported = BTreeSet::new();
        for &start in uses.keys() {
            let Some(cycle) = shortest_cycle(&uses, start) else { continue };
            if !reported.insert(BTreeSet::from_iter(cycle.clone())) {
                continue;
            }
            let describe = |pair: &[&str]| {
                let items = Vec::from_iter(uses[pair[0]][pair[1]].iter().copied());
                format!("{} uses {} ({})", pair[0], pair[1], items.join(", "))
            };
            let steps: Vec<_> = cycle.windows(2).map(describe).collect();
            lines.push(format!("src/{}: {}", folder.join("/"), steps.join(", ")));
        }
    }
    lines
}

/// Each use counts in the innermost folder that holds both its ends.
fn uses_by_folder<'s>(parsed: &Crate<'s>) -> BTreeMap<Names<'s>, Uses<'s>> {
    let mut folders = BTreeMap::<_, Uses>::new();
    for (user, module) in &parsed.modules {
        for target in module.paths.iter().filter_map(|path| parsed.resolve(user, path, 0)) {
            let depth = user.iter().zip(&target.module).take_while(|(a, b)| a == b).count();
            // An end that has no name at this depth is the folder's own `mod.rs`.
            if let (Some(from), Some(to)) = (user.get(depth), target.module.get(depth)) {
                let uses = folders.entry(user[..depth].to_vec()).or_default();
                uses.entry(from).or_default().entry(to).or_default().extend(target.item);
            }
        }
    }
    folders
}

/// The shortest chain of uses from `start` back to `start`, found breadth first.
fn shortest_cycle<'s>(uses: &Uses<'s>, start: &'s str) -> Option<Vec<&'s str>> {
    let mut seen = BTreeSet::new();
    let mut chains = VecDeque::from([vec![start]]);
    while let Some(chain) = chains.pop_front() {
        for &next in uses.get(chain[chain.len() - 1]).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&chain[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if seen.insert(next) {
                chains.push_back(longer);
            }
        }
    }
    None
}
