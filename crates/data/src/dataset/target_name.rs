//! What a target's name says of its whole numbers, since 499 may be a price or a product's code.

use heck::ToSnakeCase;

/// Last words of names whose numbers have no size, as in `category_id` and `ZipCode`.
const CODE_WORDS: [&str; 14] = [
    "label", "labels", "class", "cls", "category", "type", "group", "id", "no", "code", "sku", "zip", "zipcode",
    "postcode",
];
/// Words after which those are what is counted, as in `lines_of_code` and `sales_per_sku`.
const COUNTING_WORDS: [&str; 8] = ["per", "by", "of", "in", "n", "num", "number", "total"];
/// Any word of names such as `SalePrice` and `weight (kg)`.
const QUANTITY_WORDS: [&str; 20] = [
    "price",
    "cost",
    "amount",
    "salary",
    "income",
    "revenue",
    "sales",
    "fare",
    "rent",
    "total",
    "count",
    "quantity",
    "age",
    "weight",
    "height",
    "length",
    "area",
    "distance",
    "duration",
    "temperature",
];
/// Last words that cut a quantity into classes, as in `income_bracket` and `price_tier`.
const BIN_WORDS: [&str; 8] = ["bracket", "tier", "band", "range", "bin", "bucket", "level", "grade"];

pub(super) fn names_codes(name: &str) -> bool {
    let name = name.to_snake_case();
    let mut words = name.rsplit('_');
    words.next().is_some_and(|last| CODE_WORDS.contains(&last)) && !words.any(|word| COUNTING_WORDS.contains(&word))
}

pub(super) fn names_quantity(name: &str) -> bool {
    let name = name.to_snake_case();
    let is_binned = name.rsplit('_').next().is_some_and(|last| BIN_WORDS.contains(&last));
    !is_binned && name.split('_').any(|word| QUANTITY_WORDS.contains(&word))
}
