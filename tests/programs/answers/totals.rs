// With `--cfg regressed`, `total` starts from the beginning for each item.
#[inline(never)]
fn total(items: &[u64]) -> u64 {
    let from = |end: usize| if cfg!(regressed) { 0 } else { end };
    (0..items.len()).map(|end| items[from(end)..=end].iter().fold(0, |a, b| a * 3 ^ b)).max().unwrap()
}

#[inline(never)]
fn make(count: u64) -> Vec<u64> {
    (0..count).map(|n| n * n % 97).collect()
}

fn main() {
    println!("{}", total(&make(300 * std::env::args().count() as u64)));
}
