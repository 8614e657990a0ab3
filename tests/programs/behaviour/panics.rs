// Threads, one of which panics and unwinds.
use std::thread;

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    let workers: Vec<_> = (0..4u64)
        .map(|n| thread::spawn(move || (0..1000).sum::<u64>() / n))
        .collect();
    let results: Vec<_> = workers.into_iter().map(|worker| worker.join().ok()).collect();
    println!("{results:?}\nok");
}
