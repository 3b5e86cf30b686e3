use troupe::console::say;
use troupe::train::{catch_panic, quieten_caught_panics};

fn main() {
    if std::env::var_os("RUST_BACKTRACE").is_none_or(|wanted| wanted == "0") {
        quieten_caught_panics();
    }
    let status = catch_panic(troupe::cli::main).unwrap_or_else(|message| {
        say(format_args!("error: troupe panicked: {message}\n  help: this is a bug in troupe"));
        1
    });
    match status {
        0 => {}
        // After a failure a stage may be stuck in a driver, whose exit handlers would wait for it.
        _ => signal_hook::low_level::exit(status),
    }
}
