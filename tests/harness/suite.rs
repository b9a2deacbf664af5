//! A test binary's `main`: the command line, prerequisites and the report.

use std::process::ExitCode;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::Case;
use crate::child::{self, Tool};

/// The cases of one test binary.
///
/// It takes the arguments of `cargo test`, and:
/// - `--require-gpu`: a missing GPU is a failure, and each failure is also printed at once;
/// - `--sanitize`: run each case under compute-sanitizer;
/// - `--check`: run each case with `CUDA_RT_CHECK=1`;
/// - `--in-process NAME`: run one case here, with no time limit and none of its variables set.
#[derive(Debug)]
#[must_use]
pub struct Suite {
    cases: Vec<Case>,
    limit: Duration,
    find_gpu: Option<fn() -> Result<(), String>>,
}

/// What all the cases of one run share.
struct Run {
    limit: Duration,
    no_gpu: Option<String>,
    require_software: bool,
    tool: Tool,
    show_output: bool,
    /// A run that is stopped early never gets to its list of failures.
    reports_at_once: bool,
    /// Written by a case that must run alone, and read by the others.
    machine: RwLock<()>,
}

impl Suite {
    /// A suite of the cases of several topics, with a minute for each case.
    pub fn new(topics: impl IntoIterator<Item = Vec<Case>>) -> Self {
        let cases = topics.into_iter().flatten().collect();
        Self { cases, limit: Duration::from_secs(60), find_gpu: None }
    }

    /// Sets the time limit of each case that has none of its own.
    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Runs the cases only if `find` succeeds.
    pub fn needs_gpu(mut self, find: fn() -> Result<(), String>) -> Self {
        self.find_gpu = Some(find);
        self
    }

    /// Does what the command line asks.
    pub fn run(mut self) -> ExitCode {
        let mut words: Vec<String> = std::env::args().collect();
        if let [_, flag, name] = &words[..]
            && flag == child::FLAG
        {
            return self.run_in_process(name);
        }
        let mut take = |flag: &str| words.extract_if(.., |word| word == flag).count() > 0;
        let require_gpu = take("--require-gpu");
        let tool = match (take("--sanitize"), take("--check")) {
            (false, false) => Tool::None,
            (true, false) => Tool::Sanitizer,
            (false, true) => Tool::CheckedMode,
            (true, true) => {
                eprintln!("error: give --sanitize or --check, but not both");
                return ExitCode::FAILURE;
            }
        };
        let arguments = Arguments::from_iter(words);

        self.cases.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = self.cases.windows(2).find(|pair| pair[0].name == pair[1].name) {
            eprintln!("error: two cases are called {}; give each a `variant`", pair[0].name);
            return ExitCode::FAILURE;
        }
        self.cases.sort_by_key(|case| case.alone);

        let no_gpu = self.find_gpu.filter(|_| !arguments.list).and_then(|find| find().err());
        if let Some(reason) = &no_gpu {
            if require_gpu {
                eprintln!("error: --require-gpu was given, but there is no GPU: {reason}");
                return ExitCode::FAILURE;
            }
            println!("No GPU, so these cases are not run: {reason}");
        }
        let run = Arc::new(Run {
            limit: self.limit,
            no_gpu,
            require_software: std::env::var_os("CUDA_TESTS_REQUIRE").is_some_and(|v| v == "1"),
            tool,
            reports_at_once: require_gpu,
            show_output: arguments.nocapture || arguments.show_output,
            machine: RwLock::new(()),
        });
        let trials = self.cases.into_iter().map(|case| {
            let run = run.clone();
            Trial::ignorable_test(case.name.clone(), move || run.case(&case))
        });
        libtest_mimic::run(&arguments, trials.collect()).exit_code()
    }

    fn run_in_process(&self, name: &str) -> ExitCode {
        let outcome = match self.cases.iter().find(|case| case.name == name) {
            Some(case) => (case.body)(),
            None => Err(format!("no case is called {name}; --list names them").into()),
        };
        match outcome {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            }
        }
    }
}

impl Run {
    fn case(&self, case: &Case) -> Result<Completion, Failed> {
        if let Some(reason) = self.reason_not_to_run(case)? {
            return Ok(Completion::ignored_with(format!("not run: {reason}")));
        }
        case.preparations.iter().try_for_each(|step| step())?;
        let limit = case.limit.unwrap_or(self.limit) * self.tool.slowdown();
        let _turn = match case.alone {
            true => (Some(self.machine.write().unwrap_or_else(PoisonError::into_inner)), None),
            false => (None, Some(self.machine.read().unwrap_or_else(PoisonError::into_inner))),
        };
        let outcome = child::run(case, limit, self.tool);
        if let Err(failure) = &outcome
            && self.reports_at_once
        {
            eprintln!("---- {} ----\n{failure}", case.name);
        }
        let output = outcome?;
        if self.show_output && !output.is_empty() {
            println!("---- {} ----\n{output}", case.name);
        }
        Ok(Completion::Completed)
    }

    fn reason_not_to_run(&self, case: &Case) -> Result<Option<String>, Failed> {
        if self.no_gpu.is_some() {
            return Ok(Some("needs a GPU".into()));
        }
        let left_out = match self.tool {
            Tool::None => None,
            Tool::Sanitizer => case.unsanitized,
            Tool::CheckedMode => case.unchecked,
        };
        if let Some(reason) = left_out {
            return Ok(Some(reason.into()));
        }
        if let Some(missing) = case.hardware.iter().find_map(|check| check().err()) {
            return Ok(Some(missing));
        }
        match case.software.iter().find_map(|check| check().err()) {
            Some(missing) if self.require_software => {
                Err(format!("{missing}, and CUDA_TESTS_REQUIRE is set").into())
            }
            missing => Ok(missing),
        }
    }
}
