// Iterators, which are all inlined, and tail calls.

// std::hint::black_box is newer than Debian 12's rustc.
fn opaque(value: &u64) -> u64 {
    unsafe { std::ptr::read_volatile(value) }
}

#[inline(never)]
fn work(limit: u64) -> u64 {
    (0..limit).filter(|n| opaque(n) % 3 == 0).map(|n| n * n).sum()
}

#[inline(never)]
fn handle(key: u64) -> u64 {
    work(if key == 20 { 3000 } else { key })
}

fn main() {
    let mut sums: Vec<u64> = (0..40).map(|key| handle(opaque(&key))).collect();
    sums.sort_by_key(|sum| sum % 17);
    opaque(&sums[0]);
}
