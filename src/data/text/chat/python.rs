//! Python's behaviour, where templates rely on it and minijinja would give other text.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::values::{DEEPEST, pay_for_format};
use crate::data::read::entries;

pub fn imitate(environment: &mut Environment) {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", to_json);
    environment
        .add_test("sequence", |x: &Value| matches!(x.kind(), Seq | Map | String | Undefined));
    environment.add_test("iterable", |x: &Value| {
        matches!(x.kind(), Seq | Map | String | Undefined | Iterable)
    });
}

pub fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `json.dumps`, as `tojson` has it by default.
pub fn dumps(value: &Value) -> Result<String, Error> {
    let separators = Separators { between_items: ", ".into(), after_key: ": ".into() };
    JsonWriter { is_ascii: false, is_sorted: false, indent: None, separators, state: None }
        .write(value, 0)
}

/// The methods of strings that `pycompat` lacks.
fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let word = || from_args::<(&str,)>(args).map(|(word,)| word);
    match (value.as_str(), name) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(word()?).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(word()?).unwrap_or(text).into()),
        (Some(text), "isspace") => Ok((!text.is_empty() && text.trim().is_empty()).into()),
        (Some(text), "partition") => Ok(match text.split_once(word()?) {
            Some((before, after)) => (before, word()?, after).into(),
            None => (text, "", "").into(),
        }),
        (Some(text), "rpartition") => Ok(match text.rsplit_once(word()?) {
            Some((before, after)) => (before, word()?, after).into(),
            None => ("", "", text).into(),
        }),
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<i64>) = from_args(args)?;
            let most = most.and_then(|most| usize::try_from(most).ok());
            let parts = Vec::from_iter(text.rsplitn(most.map_or(usize::MAX, |n| n + 1), separator));
            Ok(parts.into_iter().rev().collect())
        }
        (Some(text), "index") => {
            let at = text.find(word()?).ok_or_else(|| invalid("substring not found"))?;
            Ok(text[..at].chars().count().into())
        }
        (Some(pattern), "format") => {
            pay_for_format(state, pattern, args)?;
            pycompat::unknown_method_callback(state, value, name, args)
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// `json.dumps`, with transformers' default of leaving other scripts as they are.
fn to_json(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    const WIDEST_INDENT: usize = 64;
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(WIDEST_INDENT)),
        None => indent.to_string(),
    });
    let [between_items, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("`separators` is a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let style = JsonWriter {
        is_ascii: ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false),
        is_sorted: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        separators: Separators { between_items, after_key },
        state: Some(state),
    };
    options.assert_all_used()?;
    style.write(value, 0)
}

struct Separators {
    between_items: String,
    after_key: String,
}

/// The options of `json.dumps`.
struct JsonWriter<'a> {
    is_ascii: bool,
    is_sorted: bool,
    indent: Option<String>,

    separators: Separators,
    /// The rendering whose fuel pays for the work.
    state: Option<&'a State<'a, 'a>>,
}

impl JsonWriter<'_> {
    /// Writes `value`, and charges fuel at every level, since a small value that holds another many
    /// times is huge as JSON.
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        const BYTES_PER_FUEL: usize = 64;
        let indent = self.indent.as_ref().map_or(0, String::len) * (depth + 1);
        let layout =
            2 * indent + self.separators.between_items.len() + self.separators.after_key.len();
        let pay = |bytes: usize| {
            let fuel = 1 + bytes / BYTES_PER_FUEL;
            self.state.map_or(Ok(()), |state| state.consume_fuel(fuel as u64))
        };
        pay(layout)?;
        let json = self.write_unpaid(value, depth)?;
        pay(json.len()).map(|()| json)
    }

    fn write_unpaid(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let ([open, close], items): (_, Result<Vec<_>, _>) = match value.kind() {
            _ if depth > DEEPEST => return Err(invalid("the value is nested too deeply")),
            ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => return Ok(value.to_string()),
            ValueKind::Number => return Ok(float(value.clone().try_into()?)),
            ValueKind::String => return Ok(self.string(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                (['[', ']'], value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect())
            }
            ValueKind::Map => {
                let mut entries = Vec::from_iter(entries(value));
                if self.is_sorted {
                    entries.sort_by(|a, b| a.0.cmp(&b.0));
                }
                let entry = |(key, item): &(String, Value)| {
                    Ok(self.string(key)
                        + &self.separators.after_key
                        + &self.write(item, depth + 1)?)
                };
                (['{', '}'], entries.iter().map(entry).collect())
            }
            kind => return Err(invalid(format!("`tojson` was given a value that is {kind}"))),
        };
        let items = items?;
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [inner, outer] = [depth + 1, depth].map(|depth| {
            indent.map(|unit| format!("\n{}", unit.repeat(depth))).unwrap_or_default()
        });
        let items = items.join(&(self.separators.between_items.clone() + &inner));
        Ok(format!("{open}{inner}{items}{outer}{close}"))
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        if self.is_ascii { quoted.encode_utf16().map(escape).collect() } else { quoted }
    }
}

/// A float as Python prints it. Rust switches to an exponent where Python does, but gives it no
/// plus sign and no second digit.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
