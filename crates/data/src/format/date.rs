//! Dates and times, as days since 1970.

use serde::{Deserialize, Serialize};

/// How a date such as `01/02/2024` is read. One that starts with its year, or has dots, needs no such rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DateOrder {
    /// The first of February.
    DayFirst,
    /// The second of January.
    MonthFirst,
}

pub(crate) const SECONDS_IN_DAY: f64 = 86_400.0;

fn digits(text: &str) -> Option<i64> {
    (text.len() <= 4 && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().ok())?
}

fn days(year: i64, month: i64, day: i64) -> Option<i64> {
    let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    let lengths = [31, 28 + i64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    let month = usize::try_from(month - 1).ok()?;
    let leap_days = |year: i64| year / 4 - year / 100 + year / 400;
    (1..=*lengths.get(month)?).contains(&day).then(|| {
        365 * (year - 1970) + leap_days(year - 1) - leap_days(1969) + lengths[..month].iter().sum::<i64>() + day - 1
    })
}

/// The minutes by which a zone such as `+09:00`, `-0530` or `+02` is ahead of UTC.
fn offset(zone: &str) -> Option<i64> {
    let size = zone.strip_prefix(['+', '-'])?;
    let (hours, minutes) = size.split_once(':').or(size.split_at_checked(2)).unwrap_or((size, ""));
    let (hours, minutes) = (digits(hours)?, if minutes.is_empty() { 0 } else { digits(minutes)? });
    (hours < 24 && minutes < 60).then_some((60 * hours + minutes) * if zone.starts_with('-') { -1 } else { 1 })
}

/// A time with a zone is given in UTC, as Parquet stores it.
fn seconds(time: &str) -> Option<f64> {
    let (clock, rest) =
        time.split_at(time.find(|c: char| !c.is_ascii_digit() && !":.".contains(c)).unwrap_or(time.len()));
    let mut parts = clock.split(':');
    let (hour, minute) = (digits(parts.next()?)?, digits(parts.next()?)?);
    let second = parts.next().map_or(Some(0.0), |second| second.parse::<f64>().ok())?;
    let (hour, ahead) = match &*rest.trim().to_ascii_uppercase() {
        "AM" => (hour % 12, 0),
        "PM" => (hour % 12 + 12, 0),
        "" | "Z" | "UTC" => (hour, 0),
        zone => (hour, offset(zone)?),
    };
    (hour < 24 && minute < 60 && second < 61.0).then_some((3600 * hour + 60 * (minute - ahead)) as f64 + second)
}

/// A date such as `1 Mar 2024`, `01-Mar-2024` or `March 1, 2024`.
fn with_month_name(text: &str) -> Option<f64> {
    const MONTHS: &str = "january february march april may june july august september october november december";
    let mut words = text.split([' ', '-', ',', '.']).filter(|word| !word.is_empty());
    let [a, b, year] = [words.next()?, words.next()?, words.next().filter(|year| year.len() == 4)?];
    let (year, (day, name)) = (digits(year)?, digits(a).map(|day| (day, b)).or(digits(b).map(|day| (day, a)))?);
    let month = MONTHS.split(' ').position(|month| name.len() >= 3 && month.starts_with(&name.to_lowercase()))?;
    let time = Vec::from_iter(words).join(" ");
    Some(
        days(year, month as i64 + 1, day)? as f64
            + if time.is_empty() { 0.0 } else { seconds(&time)? / SECONDS_IN_DAY },
    )
}

pub(crate) fn parse_date(text: &str, order: DateOrder) -> Option<f64> {
    with_month_number(text, order).or_else(|| with_month_name(text))
}

fn with_month_number(text: &str, order: DateOrder) -> Option<f64> {
    let (date, time) = text.trim().split_once(['T', ' ']).unwrap_or((text.trim(), "0:0"));
    let mut parts = date.split(['-', '/', '.']);
    let [a, b, c] = [parts.next()?, parts.next()?, parts.next()?];
    let [year, month, day] = match (a.len(), c.len(), parts.next()) {
        (4, _, None) => [a, b, c],
        (_, 4, None) if order == DateOrder::DayFirst || date.contains('.') => [c, b, a],
        (_, 4, None) => [c, a, b],
        _ => return None,
    };
    Some(days(digits(year)?, digits(month)?, digits(day)?)? as f64 + seconds(time.trim())? / SECONDS_IN_DAY)
}
