//! Keeps each value that a template builds small enough to print, and shallow enough to recurse on.
//!
//! Fuel pays for a list's own slots only. So a list that holds another twice, 64 times over, costs
//! next to nothing, and would fill the memory once it is made into text.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

/// The filter that passes a value on unless it is too large or too deep.
pub const CHECK: &str = "troupe_check";
/// The same for a value that is about to be put into a namespace.
pub const CHECK_PART: &str = "troupe_check_part";
/// The variable that holds the limit on a value's size. A template cannot set one with this name.
pub const MOST_BYTES: &str = "most bytes";

pub const DEEPEST: usize = 256;

/// What each item counts for, apart from its characters.
const ITEM_BYTES: usize = 8;
const ITEMS_PER_FUEL: usize = 4;
const MEASURED_BYTES_PER_FUEL: usize = 512;

pub fn add_checks(environment: &mut Environment) {
    environment.add_filter(CHECK, |state: &State, value: Value| checked(state, value, 0));
    environment.add_filter(CHECK_PART, |state: &State, value: Value| checked(state, value, 1));
    // Under `map`, these three would put views where no check replaces them. Jinja has only the first.
    environment.add_filter("reverse", |state: &State, value: &Value| {
        checked(state, filters::reverse(value)?, 0)
    });
    environment.remove_filter("chain");
    environment.remove_filter("zip");
    environment.add_filter(
        "format",
        |state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>| {
            let fields = pattern.as_str().map_or(0, |text| text.matches("%(").count());
            let values = Vec::from_iter(arguments.iter().map(|value| Value::clone(value)));
            pay_for_fields(state, fields, &values, 0)?;
            filters::format(state, pattern, arguments)
        },
    );
}

/// Pays in advance for `pattern.format(arguments)`, whose fields may each repeat an argument or be
/// padded to any width.
pub fn pay_for_format(state: &State, pattern: &str, arguments: &[Value]) -> Result<(), Error> {
    let fields = pattern.split('{').filter_map(|rest| Some(rest.split_once('}')?.0));
    let specs = fields.clone().filter_map(|field| Some(field.split_once(':')?.1));
    let numbers = specs.flat_map(|spec| spec.split(|c: char| !c.is_ascii_digit()));
    let widest = numbers.filter_map(|digits| digits.parse().ok()).max();
    pay_for_fields(state, fields.count(), arguments, widest.unwrap_or(0))
}

fn pay_for_fields(
    state: &State,
    fields: usize,
    arguments: &[Value],
    width: usize,
) -> Result<(), Error> {
    let mut size = Size::within_limit(state);
    arguments.iter().try_for_each(|argument| size.add(argument, 0))?;
    let bytes = fields.saturating_mul(size.bytes.saturating_add(width));
    state.consume_fuel(size.fuel() + (bytes / MEASURED_BYTES_PER_FUEL) as u64)
}

/// `value`, which is to lie `depth` deep in another. A lazy view is replaced by a copy of its items,
/// since views of views nest without showing it.
fn checked(state: &State, mut value: Value, depth: usize) -> Result<Value, Error> {
    if value.as_object().is_none() {
        return Ok(value);
    }
    let mut size = Size::within_limit(state);
    if value.kind() == ValueKind::Iterable {
        let items = Vec::from_iter(value.try_iter()?.take(size.most_bytes / ITEM_BYTES + 1));
        value = Value::make_object_iterable(items, |items| Box::new(items.iter().cloned()));
    }
    size.add(&value, depth)?;
    state.consume_fuel(size.fuel())?;
    Ok(value)
}

/// The size of values as they would print: a part counts each time that it occurs.
struct Size {
    items: usize,
    bytes: usize,
    most_bytes: usize,
}

impl Size {
    fn within_limit(state: &State) -> Self {
        let most_bytes = state.lookup(MOST_BYTES).and_then(|most| most.as_usize());
        Self { items: 0, bytes: 0, most_bytes: most_bytes.expect("each rendering has a limit") }
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.bytes += ITEM_BYTES + value.as_str().map_or(0, str::len);
        if self.bytes > self.most_bytes {
            return Err(ErrorKind::OutOfFuel.into());
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        let refusal = |what: String| Err(Error::new(ErrorKind::InvalidOperation, what));
        if depth > DEEPEST {
            return refusal(format!("it nests lists or objects over {DEEPEST} deep"));
        }
        // These change after they are measured, and could come to hold themselves.
        let is_named = |name| object.type_name().ends_with(name);
        if depth > 0 && (is_named("::Namespace") || is_named("::Loop")) {
            return refusal("it puts a namespace or `loop` inside another value".into());
        }
        if value.kind() == ValueKind::Map {
            let mut pairs = object.try_iter_pairs().into_iter().flatten();
            pairs.try_for_each(|(key, item)| {
                self.add(&key, depth + 1)?;
                self.add(&item, depth + 1)
            })
        } else {
            object.try_iter().into_iter().flatten().try_for_each(|item| self.add(&item, depth + 1))
        }
    }

    /// What the measuring costs.
    fn fuel(&self) -> u64 {
        (self.items / ITEMS_PER_FUEL + self.bytes / MEASURED_BYTES_PER_FUEL) as u64
    }
}
