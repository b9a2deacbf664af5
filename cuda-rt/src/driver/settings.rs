//! CUDA's own environment variables, where they change what can wait on the device.

use std::sync::LazyLock;

use crate::base::error::{Error, ErrorKind, Result};

const LAUNCH_BLOCKING: &str = "CUDA_LAUNCH_BLOCKING";
pub(crate) const MAX_CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
pub(crate) const SCALE_LAUNCH_QUEUES: &str = "CUDA_SCALE_LAUNCH_QUEUES";

/// The driver reads its variables once, when it starts. So do we, at our first stream.
pub(crate) static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::parse(|name| std::env::var(name).unwrap_or_default()));

#[derive(Debug, PartialEq)]
pub(crate) struct Settings {
    /// Each launch returns only when its kernel has ended.
    launches_block: bool,
    /// How many hardware queues the streams of a device share.
    pub(crate) connections: usize,
    /// The size of the driver's queues, against the default.
    pub(crate) queue_scale: f64,
}

impl Settings {
    fn parse(variable: impl Fn(&str) -> String) -> Self {
        let number = |name| variable(name).trim().parse::<usize>().ok();
        let queue_scale = match variable(SCALE_LAUNCH_QUEUES).trim() {
            "0.25x" => 0.25,
            "0.5x" => 0.5,
            "2x" => 2.0,
            "4x" => 4.0,
            _ => 1.0,
        };
        Self {
            launches_block: number(LAUNCH_BLOCKING).is_some_and(|value| value != 0),
            connections: number(MAX_CONNECTIONS).unwrap_or(8).clamp(1, 32),
            queue_scale,
        }
    }

    /// Refuses work that waits on the device, if a launch behind that work would never return.
    pub(crate) fn check_launches_return(&self, call: &'static str) -> Result<()> {
        if !self.launches_block {
            return Ok(());
        }
        let why = format!(
            "{LAUNCH_BLOCKING} makes each launch wait for its stream, so nothing may wait there for \
             a gate or a signal; unset that variable"
        );
        Err(Error::new(ErrorKind::Unsupported, call, why))
    }

    /// Refuses a signal wait that would also hold up the work which is to end it.
    pub(crate) fn check_signal_wait(&self, call: &'static str) -> Result<()> {
        self.check_launches_return(call)?;
        if self.connections > 1 {
            return Ok(());
        }
        let why = format!(
            "with {MAX_CONNECTIONS}=1 a signal wait holds up every stream, also the one that is to \
             write the signal; raise that variable, or order the streams with an event"
        );
        Err(Error::new(ErrorKind::Unsupported, call, why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Settings {
        Settings::parse(|asked| if asked == name { value.to_owned() } else { String::new() })
    }

    #[test]
    fn unset_and_unknown_values_give_cudas_defaults() {
        let defaults = Settings { launches_block: false, connections: 8, queue_scale: 1.0 };
        for name in [LAUNCH_BLOCKING, MAX_CONNECTIONS, SCALE_LAUNCH_QUEUES] {
            assert_eq!(with(name, ""), defaults);
            assert_eq!(with(name, "many"), defaults);
        }
        assert_eq!(with(LAUNCH_BLOCKING, "0"), defaults);
    }

    #[test]
    fn documented_values_are_read() {
        assert!(with(LAUNCH_BLOCKING, "1").launches_block);
        assert_eq!(with(MAX_CONNECTIONS, "32").connections, 32);
        assert_eq!(with(SCALE_LAUNCH_QUEUES, "0.25x").queue_scale, 0.25);
    }
}
