//! cuBLASLt's descriptors and choice of algorithm, remembered for each kind of product.

use std::ptr::{from_ref, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cuda_sys::cublaslt::{
    self as sys, cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue,
    cublasLtMatmulDescAttributes_t as DescriptionKey,
    cublasLtMatmulPreferenceAttributes_t as PreferenceKey,
    cublasLtMatrixLayoutAttribute_t as LayoutKey, cublasLtReductionScheme_t as Reduction,
    cublasOperation_t,
};
use cuda_sys::driver::CUdeviceptr;

use super::clusters::PartitionSize;
use super::element::Kind;
use super::{Activation, Blas, Layout, Precision, WORKSPACE};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process::{self, Raw, lock};
use crate::features::library::{self, library};

/// With so many plans, of about 1 KiB each, all are forgotten.
const MOST_PLANS: usize = 1 << 15;

/// All that decides which kernels a product runs. Arrays are of `a`, `b`, and `out`, which is
/// column-major. Alignments are in bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub(super) layouts: [Layout; 3],
    pub(super) kinds: [Kind; 3],
    pub(super) alignments: [u8; 3],
    pub(super) bias_alignment: Option<u8>,
    pub(super) has_scales: bool,
    pub(super) precision: Precision,
    pub(super) activation: Option<Activation>,
    /// That of the stream, unless it has the whole device.
    pub(super) partition: Option<PartitionSize>,
    /// Each of `alpha` and `beta`, if it is 0 or 1. One algorithm has other kernels for those.
    pub(super) special_factors: [Option<u8>; 2],
}

/// The addresses that cuBLASLt takes in a [`Description`], and not as arguments.
#[derive(Clone, Copy)]
pub(super) struct Pointers {
    pub(super) bias: Option<CUdeviceptr>,
    pub(super) scales: [Option<CUdeviceptr>; 2],
}

impl Pointers {
    pub(super) fn any(self) -> bool {
        self.bias.is_some() || self.scales[0].is_some()
    }
}

/// One of cuBLASLt's objects in host memory. Once it is set up, threads only read it.
pub(super) struct Descriptor<T> {
    raw: Raw<*mut T>,
    destroy: unsafe fn(*mut T) -> Result<()>,
}

impl<T> Descriptor<T> {
    pub(super) fn raw(&self) -> *mut T {
        self.raw.get()
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and cuBLASLt keeps no pointer to it after a call.
        let _ = unsafe { (self.destroy)(self.raw()) };
    }
}

/// Makes a [`Descriptor`].
macro_rules! create {
    ($create:ident($($argument:expr),*), $destroy:ident) => {{
        let mut raw = null_mut();
        library!($create(&mut raw $(, $argument)*))
            .map(|()| Descriptor { raw: Raw::new(raw), destroy: |raw| library!($destroy(raw)) })
    }};
}

/// Sets an attribute of a [`Descriptor`]. The library refuses a value of the wrong size.
macro_rules! set {
    ($set:ident, $descriptor:expr, $key:expr, $value:expr) => {{
        let value = $value;
        library!($set($descriptor.raw(), $key, from_ref(&value).cast(), size_of_val(&value)))
    }};
}

pub(super) type Description = Descriptor<sys::cublasLtMatmulDescOpaque_t>;
type MatrixLayout = Descriptor<sys::cublasLtMatrixLayoutOpaque_t>;
type Preference = Descriptor<sys::cublasLtMatmulPreferenceOpaque_t>;

impl Description {
    pub(super) fn new(problem: &Problem, pointers: Pointers) -> Result<Self> {
        let (compute, factors) = match problem.precision {
            Precision::F32 => (Compute::CUBLAS_COMPUTE_32F, Kind::F32),
            Precision::Tf32 => (Compute::CUBLAS_COMPUTE_32F_FAST_TF32, Kind::F32),
            Precision::F64 => (Compute::CUBLAS_COMPUTE_64F, Kind::F64),
        };
        let epilogue = match (problem.activation, pointers.bias) {
            (None, None) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (None, Some(_)) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (Some(Activation::Relu), None) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (Some(Activation::Relu), Some(_)) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
            (Some(Activation::Gelu), None) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (Some(Activation::Gelu), Some(_)) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        let [a, b, _] = problem.layouts.map(|layout| match layout.is_row_major {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        });
        // 0 stands for the whole device.
        let multiprocessors = problem.partition.map_or(0, |size| size.multiprocessors);
        let words: [(_, u32); 4] = [
            (DescriptionKey::CUBLASLT_MATMUL_DESC_TRANSA, a.0 as _),
            (DescriptionKey::CUBLASLT_MATMUL_DESC_TRANSB, b.0 as _),
            (DescriptionKey::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue.0 as _),
            (DescriptionKey::CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, multiprocessors as _),
        ];
        let addresses = [
            (DescriptionKey::CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias),
            (DescriptionKey::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.scales[0]),
            (DescriptionKey::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.scales[1]),
        ];
        // SAFETY: these calls only copy values into the new object.
        unsafe {
            let new = create!(
                cublasLtMatmulDescCreate(compute, factors.raw()),
                cublasLtMatmulDescDestroy
            )?;
            for (key, word) in words {
                set!(cublasLtMatmulDescSetAttribute, new, key, word)?;
            }
            for (key, address) in addresses.into_iter().filter_map(|(key, it)| Some((key, it?))) {
                set!(cublasLtMatmulDescSetAttribute, new, key, address)?;
            }
            if pointers.bias.is_some() {
                let key = DescriptionKey::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE;
                set!(cublasLtMatmulDescSetAttribute, new, key, problem.kinds[2].raw())?;
            }
            Ok(new)
        }
    }
}

impl MatrixLayout {
    /// Describes the memory as column-major, which a [`Description`] transposes if it is not.
    fn new(layout: Layout, kind: Kind, batch: usize) -> Result<Self> {
        let Layout { line, lines, stride, batch_stride, .. } = layout;
        // SAFETY: these calls only copy values into the new object.
        unsafe {
            let new = create!(
                cublasLtMatrixLayoutCreate(kind.raw(), line as _, lines as _, stride.max(1) as _),
                cublasLtMatrixLayoutDestroy
            )?;
            let key = LayoutKey::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
            set!(cublasLtMatrixLayoutSetAttribute, new, key, batch as i32)?;
            let key = LayoutKey::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
            set!(cublasLtMatrixLayoutSetAttribute, new, key, batch_stride as i64)?;
            Ok(new)
        }
    }
}

impl Preference {
    fn new(problem: &Problem) -> Result<Self> {
        let [a, b, out] = problem.alignments.map(u32::from);
        let out = problem.bias_alignment.map_or(out, |bias| out.min(bias.into()));
        // The other schemes keep partial sums in the output's type.
        let reduction = match problem.kinds[2] {
            Kind::F32 | Kind::F64 => Reduction::CUBLASLT_REDUCTION_SCHEME_MASK,
            _ => Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        };
        let words = [
            (PreferenceKey::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (PreferenceKey::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (PreferenceKey::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out),
            (PreferenceKey::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out),
            (PreferenceKey::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction.0 as _),
        ];
        // SAFETY: these calls only copy values into the new object.
        unsafe {
            let new = create!(cublasLtMatmulPreferenceCreate(), cublasLtMatmulPreferenceDestroy)?;
            for (key, word) in words {
                set!(cublasLtMatmulPreferenceSetAttribute, new, key, word)?;
            }
            let key = PreferenceKey::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            set!(cublasLtMatmulPreferenceSetAttribute, new, key, WORKSPACE as u64)?;
            Ok(new)
        }
    }
}

/// How to compute one [`Problem`].
pub(super) struct Plan {
    /// It has the [`Pointers`] of the first call.
    pub(super) description: Description,
    layouts: [MatrixLayout; 3],
    pub(super) algorithm: sys::cublasLtMatmulAlgo_t,
    /// In bytes.
    pub(super) workspace: usize,
    pub(super) has_run: AtomicBool,
}

impl Plan {
    pub(super) fn layouts(&self) -> [sys::cublasLtMatrixLayout_t; 3] {
        self.layouts.each_ref().map(Descriptor::raw)
    }
}

impl Blas {
    pub(super) fn plan(
        &self,
        call: &'static str,
        problem: &Problem,
        pointers: Pointers,
    ) -> Result<Arc<Plan>> {
        process::check(call)?;
        if let Some(plan) = lock(&self.shared.plans).get(problem) {
            return Ok(plan.clone());
        }
        let choose = || self.choose(call, problem, pointers);
        let plan = Arc::new(library::first_call(self.device(), call, choose)?);
        let mut plans = lock(&self.shared.plans);
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        Ok(plans.entry(*problem).or_insert(plan).clone())
    }

    /// Asks cuBLASLt's heuristic, which may load kernels to look at them.
    #[cold]
    fn choose(&self, call: &'static str, problem: &Problem, pointers: Pointers) -> Result<Plan> {
        let Problem { layouts, kinds, .. } = *problem;
        let layout = |at: usize| MatrixLayout::new(layouts[at], kinds[at], layouts[2].batch);
        let layouts = [layout(0)?, layout(1)?, layout(2)?];
        let [a, b, out] = layouts.each_ref().map(Descriptor::raw);
        let handle = self.shared.for_products.as_lt();
        let preference = Preference::new(problem)?;
        let best_for = |description: &Description| {
            let mut best = sys::cublasLtMatmulHeuristicResult_t::default();
            let mut count = 0;
            // SAFETY: every object is alive, and there is room for one result.
            unsafe {
                library!(cublasLtMatmulAlgoGetHeuristic(
                    handle,
                    description.raw(),
                    a,
                    b,
                    out,
                    out,
                    preference.raw(),
                    1,
                    &mut best,
                    &mut count
                ))
            }
            .map_err(|error| explain_refusal(error, call, problem))?;
            if count > 0 { Ok(best) } else { Err(no_kernel(call, problem)) }
        };

        let description = Description::new(problem, pointers)?;
        let best = best_for(&description)?;
        let mut algorithm = best.algo;
        let mut workspace = best.workspaceSize;
        if let Some(partition) = problem.partition
            && !partition.fits(&algorithm)?
        {
            // The heuristic takes no limit on clusters, but makes none larger than the multiprocessors
            // that it is told of. The algorithm then runs on all that the partition has.
            let narrow = Problem { partition: Some(partition.one_cluster()), ..*problem };
            algorithm = best_for(&Description::new(&narrow, pointers)?)?.algo;
            let mut checked = sys::cublasLtMatmulHeuristicResult_t::default();
            // SAFETY: every object is alive, and `checked` is writable.
            unsafe {
                library!(cublasLtMatmulAlgoCheck(
                    handle,
                    description.raw(),
                    a,
                    b,
                    out,
                    out,
                    &algorithm,
                    &mut checked
                ))
            }?;
            workspace = checked.workspaceSize;
        }
        Ok(Plan { description, layouts, algorithm, workspace, has_run: AtomicBool::new(false) })
    }
}

fn explain_refusal(error: Error, call: &'static str, problem: &Problem) -> Error {
    match error.kind() {
        ErrorKind::Unsupported | ErrorKind::InvalidInput => no_kernel(call, problem),
        _ => error,
    }
}

fn no_kernel(call: &'static str, problem: &Problem) -> Error {
    let [a, b, out] = problem.kinds;
    let advice = match a.is_fp8() {
        true => "see `Blas::matmul` for what 8-bit inputs need",
        false => "try it without a bias or an activation, or in smaller parts",
    };
    let why = format!("cuBLAS has no kernel for this product of {a:?} and {b:?} into {out:?}");
    Error::new(ErrorKind::Unsupported, call, why).with_detail(advice)
}
