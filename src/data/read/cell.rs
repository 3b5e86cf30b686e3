//! A row's cells as the text, lists, objects and flags that they stand for, in any format of file.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::data::error::Flaw;

/// A column's or a key's name in the form in which names are compared.
pub fn canonical(name: &str) -> String {
    name.trim().to_lowercase()
}

pub fn is_blank(value: &Value) -> bool {
    value.is_none()
        || value.is_undefined()
        || value.as_str().map_or_else(|| value.len() == Some(0), |text| text.trim().is_empty())
}

/// The keys and values of an object, in their order.
pub fn entries(object: &Value) -> impl Iterator<Item = (String, Value)> + use<> {
    let pairs = object.as_object().filter(|_| object.kind() == ValueKind::Map);
    let pairs = pairs.and_then(|object| object.try_iter_pairs()).into_iter().flatten();
    pairs.map(|(key, value)| (key.to_string(), value))
}

/// The value of an object's key, unless that is missing or null.
pub fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// A copy of an object in which `key` has this value.
pub fn with_field(object: &Value, key: &str, value: impl Into<Value>) -> Value {
    Value::from_pairs(entries(object).chain([(key.into(), value.into())]))
}

pub fn without_field(object: &Value, key: &str) -> Value {
    Value::from_pairs(entries(object).filter(|(name, _)| name != key))
}

/// The items of a list. `None` for any other value.
pub fn items(list: &Value) -> Option<Vec<Value>> {
    list.try_iter().ok().filter(|_| list.kind() == ValueKind::Seq).map(Vec::from_iter)
}

/// The value that a string of JSON stands for, which is how a CSV cell holds a list. Any other
/// value is returned as it is.
pub fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_else(|| value.clone())
}

/// The text of the cell in column `name`. A number counts as text, as it would in a CSV file.
pub fn text(name: &str, value: &Value) -> Result<String, Flaw> {
    match value.kind() {
        ValueKind::String | ValueKind::Number => Ok(value.to_string()),
        ValueKind::None => Ok(String::new()),
        kind => Err(Flaw::new(format!("`{name}` is a {kind}, not text"), "make it a string")),
    }
}

/// True or false, as a Boolean or as the word that a table has for one.
pub fn boolean(value: &Value) -> Option<bool> {
    match value.kind() {
        ValueKind::Bool => Some(value.is_true()),
        _ => canonical(value.as_str()?).parse().ok(),
    }
}

/// True or false, as [`boolean`] reads them, or as 1 or 0.
pub fn flag(value: &Value) -> Option<bool> {
    let number = || f64::try_from(parsed(value)).ok().filter(|&x| x == 0.0 || x == 1.0);
    boolean(value).or_else(|| Some(number()? == 1.0))
}
