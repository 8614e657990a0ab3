// Iterators, which are all inlined, and tail calls.
use std::hint::black_box;

#[inline(never)]
fn work(limit: u64) -> u64 {
    (0..limit).filter(|n| black_box(n) % 3 == 0).map(|n| n * n).sum()
}

#[inline(never)]
fn handle(key: u64) -> u64 {
    work(if key == 20 { 3000 } else { key })
}

fn main() {
    let mut sums: Vec<u64> = (0..40).map(|key| handle(black_box(key))).collect();
    sums.sort_by_key(|sum| sum % 17);
    black_box(sums);
}
