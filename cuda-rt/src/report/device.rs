//! One device's part of the report.

use std::fmt;

use crate::base::error::{ErrorKind, Result};
use crate::base::limits::Limit;
use crate::device::{Device, DeviceAttribute, MemoryInfo};

const LIMITS: [Limit; 7] = [
    Limit::StackSize,
    Limit::PrintfFifoSize,
    Limit::MallocHeapSize,
    Limit::DevRuntimeSyncDepth,
    Limit::DevRuntimePendingLaunchCount,
    Limit::MaxL2FetchGranularity,
    Limit::PersistingL2CacheSize,
];

/// What signals can do beyond 32-bit waits and writes, which every device has.
const SIGNALS: [(&str, DeviceAttribute); 4] = [
    ("64-bit values", DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS),
    ("NOR waits", DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR),
    ("flushing remote writes", DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES),
    ("atomic reductions", DeviceAttribute::CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED),
];

/// Plain values, so that a report does not keep the device open.
#[derive(Clone, Debug)]
pub(super) struct Description {
    name: String,
    pub(super) compute_capability: (u32, u32),
    memory: MemoryInfo,
    limits: [Result<usize>; LIMITS.len()],
    signals: [Result<i32>; SIGNALS.len()],
}

impl Description {
    pub(super) fn read(ordinal: usize) -> Result<Self> {
        let device = Device::new(ordinal)?;
        Ok(Self {
            name: device.name().to_owned(),
            compute_capability: device.compute_capability(),
            memory: device.memory()?,
            limits: LIMITS.map(|limit| device.limit(limit)),
            signals: SIGNALS.map(|(_, attribute)| device.capability(attribute)),
        })
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.compute_capability;
        let free = self.memory.free >> 20;
        let total = self.memory.total >> 20;
        writeln!(
            f,
            "{}, compute capability {major}.{minor}, {free} of {total} MiB free",
            self.name
        )?;
        writeln!(f, "  Limits")?;
        for (limit, value) in LIMITS.iter().zip(&self.limits) {
            let value = match value {
                Ok(value) => value.to_string(),
                Err(error) if error.kind() == ErrorKind::UnsupportedLimit => "unsupported".into(),
                Err(error) => error.to_string(),
            };
            writeln!(f, "    {:<30}{value}", format!("{limit:?}"))?;
        }
        writeln!(f, "  Signals")?;
        for ((name, _), value) in SIGNALS.iter().zip(&self.signals) {
            match value {
                Ok(0) => writeln!(f, "    {name:<30}no")?,
                Ok(_) => writeln!(f, "    {name:<30}yes")?,
                Err(error) => writeln!(f, "    {name:<30}{error}")?,
            }
        }
        Ok(())
    }
}
