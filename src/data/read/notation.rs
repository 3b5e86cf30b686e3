//! Numbers as spreadsheets write them: with a decimal point or comma, and perhaps in thousands.

/// The character before a number's fraction. The other mark may separate its thousands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    /// The mark with which `text` is a number, if there is just one.
    pub fn proven_by(text: &str) -> Option<Self> {
        match [Self::Point, Self::Comma].map(|mark| mark.read(text)) {
            [Some(_), None] => Some(Self::Point),
            [None, Some(_)] => Some(Self::Comma),
            _ => None,
        }
    }

    pub fn read(self, text: &str) -> Option<f64> {
        let (decimal, other) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        if let Some(number) = text.parse().ok().filter(|_| !text.contains(other)) {
            return Some(number);
        }
        let digits = text.strip_prefix(['-', '−', '+']).unwrap_or(text);
        let sign = if text.starts_with(['-', '−']) { -1.0 } else { 1.0 };
        let (whole, fraction) = digits.split_once(decimal).unwrap_or((digits, ""));
        let groups = Vec::from_iter(whole.split([other, ' ', '\u{a0}', '\u{202f}', '\'', '’']));
        let leads = (1..=3).contains(&groups[0].len()) && !groups[0].starts_with('0');
        let is_grouped = leads && groups[1..].iter().all(|group| group.len() == 3);
        let plain = format!("{}.{fraction}", groups.concat());
        let is_sound = (groups.len() == 1 || is_grouped) && !plain.starts_with(['-', '+']);
        plain.parse::<f64>().ok().filter(|_| is_sound).map(|number| sign * number)
    }
}

pub fn is_number(text: &str) -> bool {
    [DecimalMark::Point, DecimalMark::Comma].iter().any(|mark| mark.read(text.trim()).is_some())
}

/// Why a cell is not read.
#[derive(Debug, PartialEq)]
pub enum Misread {
    NoNumber,
    /// The cell has one decimal mark, and the rest of its file the other.
    OtherMark,
    /// The cell reads differently with each mark, as `1,234` does, and no number in its file tells
    /// which is meant.
    Ambiguous,
}

/// Reads one file's numbers, and remembers its decimal mark once a number has shown it.
#[derive(Default)]
pub struct Notation(Option<DecimalMark>);

impl Notation {
    /// The number in `text`. If it is the first that depends on the mark and does not show which is
    /// meant, `survey` looks for the mark in the rest of the file.
    pub fn read(
        &mut self,
        text: &str,
        survey: impl FnOnce() -> Option<DecimalMark>,
    ) -> Result<f64, Misread> {
        if let Some(number) = self.0.and_then(|mark| mark.read(text)) {
            return Ok(number);
        }
        match [DecimalMark::Point, DecimalMark::Comma].map(|mark| mark.read(text)) {
            [None, None] => Err(Misread::NoNumber),
            [Some(one), Some(other)] if one.total_cmp(&other).is_eq() => Ok(one),
            _ if self.0.is_some() => Err(Misread::OtherMark),
            _ => {
                let mark =
                    DecimalMark::proven_by(text).or_else(survey).ok_or(Misread::Ambiguous)?;
                self.0.insert(mark).read(text).ok_or(Misread::OtherMark)
            }
        }
    }
}

/// `true` or `false` in any letter case, as spreadsheets write them.
pub fn parse_boolean(text: &str) -> Option<bool> {
    [false, true]
        .into_iter()
        .find(|&it| text.eq_ignore_ascii_case(if it { "true" } else { "false" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_has_a_reading_for_each_mark_that_it_could_have() {
        for (text, point, comma) in [
            ("12", Some(12.0), Some(12.0)),
            ("-1.5", Some(-1.5), None),
            ("−1,5", None, Some(-1.5)),
            ("1,5E-03", None, Some(0.0015)),
            (",5", None, Some(0.5)),
            ("0,125", None, Some(0.125)),
            ("1,250", Some(1250.0), Some(1.25)),
            ("1234.500", Some(1234.5), None),
            ("1.234.567", None, Some(1_234_567.0)),
            ("1,234.5", Some(1234.5), None),
            ("1\u{a0}234,5", None, Some(1234.5)),
            ("1'234", Some(1234.0), Some(1234.0)),
            ("01.02.2024", None, None),
            ("1 2", None, None),
            ("--1", None, None),
            ("-", None, None),
            ("", None, None),
        ] {
            assert_eq!(
                (DecimalMark::Point.read(text), DecimalMark::Comma.read(text)),
                (point, comma),
                "{text}"
            );
        }
    }
}
