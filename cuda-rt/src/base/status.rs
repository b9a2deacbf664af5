//! How far a piece of work has come.

use std::fmt;
use std::str::FromStr;

use crate::base::error::{Error, ErrorKind};

/// How far a piece of CUDA or OpenCL work has come.
///
/// States compare in the order that work passes through them, with `Error` last. Their raw values
/// are OpenCL's, which count down.
///
/// ```
/// use cuda_rt::ExecutionStatus;
///
/// assert!(ExecutionStatus::Queued < ExecutionStatus::Running);
/// assert_eq!(i32::from(ExecutionStatus::Queued), 3);
/// assert_eq!(ExecutionStatus::try_from(-5)?, ExecutionStatus::Error);
/// assert_eq!("RUNNING".parse::<ExecutionStatus>()?.to_string(), "RUNNING");
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "CL_EVENT_COMMAND_EXECUTION_STATUS")]
#[repr(i32)]
pub enum ExecutionStatus {
    /// The host holds the work back.
    #[doc(alias = "CL_QUEUED")]
    Queued = 3,
    /// The device has been given the work, and has not been seen to start it.
    #[doc(alias = "CL_SUBMITTED")]
    Submitted = 2,
    /// The device has started the work.
    #[doc(alias = "CL_RUNNING")]
    Running = 1,
    /// The work has finished.
    #[doc(alias = "CL_COMPLETE")]
    Complete = 0,
    /// The work has failed. The event that reported this has the failure's own code.
    Error = -1,
}

impl ExecutionStatus {
    /// Every state, in ascending order.
    pub const ALL: [Self; 5] =
        [Self::Queued, Self::Submitted, Self::Running, Self::Complete, Self::Error];

    /// The status that an answer of `is_complete` stands for, unless the work is still pending.
    pub(crate) fn of_ended(is_complete: Result<bool, Error>) -> Option<Self> {
        match is_complete {
            Ok(is_complete) => is_complete.then_some(Self::Complete),
            // A stream callback may not ask the driver.
            Err(error) if error.kind() == ErrorKind::WouldDeadlock => None,
            Err(_) => Some(Self::Error),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Queued => "QUEUED",
            Self::Submitted => "SUBMITTED",
            Self::Running => "RUNNING",
            Self::Complete => "COMPLETE",
            Self::Error => "ERROR",
        }
    }
}

impl Ord for ExecutionStatus {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        i32::from(*other).cmp(&i32::from(*self))
    }
}

impl PartialOrd for ExecutionStatus {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl From<ExecutionStatus> for i32 {
    fn from(status: ExecutionStatus) -> Self {
        status as i32
    }
}

/// Every negative value is `Error`. A value above 3 is refused.
impl TryFrom<i32> for ExecutionStatus {
    type Error = Error;

    fn try_from(raw: i32) -> Result<Self, Error> {
        match raw {
            3 => Ok(Self::Queued),
            2 => Ok(Self::Submitted),
            1 => Ok(Self::Running),
            0 => Ok(Self::Complete),
            ..0 => Ok(ExecutionStatus::Error),
            4.. => Err(Error::new(
                ErrorKind::InvalidInput,
                "ExecutionStatus::try_from",
                format!("{raw} is not an execution status: expected 3, 2, 1, 0 or a negative code"),
            )),
        }
    }
}

impl fmt::Display for ExecutionStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes exactly the names that `Display` gives.
impl FromStr for ExecutionStatus {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|status| status.name() == name);
        found.ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::new(
                ErrorKind::InvalidInput,
                "ExecutionStatus::from_str",
                format!("{name:?} is not an execution status: expected one of {names}"),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ExecutionStatus::{self, *};

    const NAMES: [&str; 5] = ["QUEUED", "SUBMITTED", "RUNNING", "COMPLETE", "ERROR"];

    #[test]
    fn all_lists_the_states_in_ascending_order() {
        let all = ExecutionStatus::ALL;
        assert_eq!(all, [Queued, Submitted, Running, Complete, Error]);
        assert!(all.is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn raw_values_are_opencls() {
        assert_eq!(ExecutionStatus::ALL.map(i32::from), [3, 2, 1, 0, -1]);
        let back = [3, 2, 1, 0, -1].map(|raw| ExecutionStatus::try_from(raw).unwrap());
        assert_eq!(back, ExecutionStatus::ALL);
    }

    #[test]
    fn every_negative_value_is_an_error_and_the_rest_are_refused() {
        for raw in [-2, -5, -9999, i32::MIN] {
            assert_eq!(ExecutionStatus::try_from(raw).unwrap(), Error);
        }
        for raw in [4, 700, i32::MAX] {
            let message = ExecutionStatus::try_from(raw).unwrap_err().to_string();
            assert!(message.contains(&raw.to_string()), "{message}");
        }
    }

    #[test]
    fn names_round_trip_and_can_be_padded() {
        assert_eq!(ExecutionStatus::ALL.map(|s| s.to_string()), NAMES);
        let back = NAMES.map(|name| name.parse::<ExecutionStatus>().unwrap());
        assert_eq!(back, ExecutionStatus::ALL);
        assert_eq!(format!("{Error:>7}"), "  ERROR");
    }

    #[test]
    fn any_other_name_is_refused_with_the_list() {
        for name in ["", "queued", "Queued", " QUEUED", "CL_QUEUED", "3"] {
            let message = name.parse::<ExecutionStatus>().unwrap_err().to_string();
            assert!(message.contains(&NAMES.join(", ")), "{message}");
        }
    }
}
