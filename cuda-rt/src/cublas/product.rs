//! Matrix products: their options and checks.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys::cublaslt as sys;
use smallvec::{SmallVec, smallvec};

use super::element::Kind;
use super::plan::{Description, Pointers, Problem};
use super::{Blas, Element, Float, Layout, Matrix, MatrixMut};
use crate::error::{Error, Result};
use crate::library::{self, library};
use crate::memory::{Region, View, ViewMut};
use crate::stream::Stream;
use crate::submit::Operation;

/// The precision in which a product multiplies and sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "cublasComputeType_t")]
pub enum Precision {
    /// For `f32` and all smaller types. Partial sums are never rounded to a smaller output type.
    F32,
    /// For `f32`: tensor cores may first round the inputs to 10 bits of mantissa.
    Tf32,
    /// For `f64`.
    F64,
}

/// A function that a product applies to each element of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
}

/// How [`Blas::matmul`] computes `out = activation(alpha * a * b + beta * out + bias)`.
///
/// `T` is the output's type.
///
/// ```no_run
/// # use cuda_rt::cublas::{Activation, Precision, Product};
/// # fn demo(bias: &cuda_rt::DeviceBuffer<f32>) {
/// let layer = Product::new(Precision::Tf32).bias(bias).activation(Activation::Relu);
/// let accumulate = Product::<f32>::new(Precision::F32).beta(1.0);
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Product<'a, T> {
    precision: Precision,
    alpha: f64,
    beta: f64,
    activation: Option<Activation>,
    bias: Option<View<'a, T>>,
    scales: Option<[View<'a, f32>; 2]>,
}

impl<'a, T: Float> Product<'a, T> {
    /// Plain `out = a * b`.
    pub fn new(precision: Precision) -> Self {
        Self { precision, alpha: 1.0, beta: 0.0, activation: None, bias: None, scales: None }
    }

    /// Multiplies `a * b` by `alpha`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta` times what `out` held. With the default of 0 that is ignored, even a NaN.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Adds `bias` to each row of a row-major output, or to each column of a column-major one.
    pub fn bias(self, bias: impl Into<View<'a, T>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies `activation` last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// For 8-bit inputs: one factor for all of `a` and one for all of `b`, read on the device.
    /// Each must lie at a multiple of 16 bytes.
    pub fn scales(self, a: impl Into<View<'a, f32>>, b: impl Into<View<'a, f32>>) -> Self {
        Self { scales: Some([a.into(), b.into()]), ..self }
    }
}

/// A matrix without its type, so that the product is compiled only once.
#[derive(Clone, Copy)]
struct Operand<'a> {
    region: Region<'a>,
    layout: Layout,
    kind: Kind,
    scale: Option<View<'a, f32>>,
}

/// A product without its types.
struct Call<'a> {
    name: &'static str,
    out: Operand<'a>,
    inputs: [Operand<'a>; 2],
    precision: Precision,
    /// `alpha` and `beta`, rounded to the precision.
    factors: [f64; 2],
    activation: Option<Activation>,
    /// With its number of elements.
    bias: Option<(Region<'a>, usize)>,
}

impl<'a> Call<'a> {
    #[inline]
    fn new<A: Element, B: Element, T: Float>(
        name: &'static str,
        out: MatrixMut<'a, T>,
        (a, b): (Matrix<'a, A>, Matrix<'a, B>),
        product: Product<'a, T>,
    ) -> Self {
        let Product { precision, alpha, beta, activation, bias, scales } = product;
        let scale = |at: usize| scales.map(|scales| scales[at]);
        let operand = |region, layout, kind, scale| Operand { region, layout, kind, scale };
        let inputs = [
            operand(a.view.region(), a.layout, A::KIND, scale(0)),
            operand(b.view.region(), b.layout, B::KIND, scale(1)),
        ];
        let out = operand(out.view.region(), out.layout, T::KIND, None);
        let bias = bias.map(|bias| (bias.region(), bias.len()));
        let round = |it: f64| if precision == Precision::F64 { it } else { f64::from(it as f32) };
        Self { name, out, inputs, precision, factors: [alpha, beta].map(round), activation, bias }
    }

    fn check(&self) -> Result<()> {
        let refuse = |why: String| Err(Error::invalid(self.name, why));
        let (out, [a, b]) = (self.out.layout, self.inputs.map(|input| input.layout));
        let ((m, k), (inner, n)) = (a.shape(), b.shape());
        let fits_batch = |input: Layout| [1, out.batch].contains(&input.batch);
        if k != inner || out.shape() != (m, n) || !fits_batch(a) || !fits_batch(b) {
            return refuse(format!("{a} times {b} does not give {out}"));
        }
        if let Some((_, len)) = self.bias.filter(|&(_, len)| len != out.line) {
            return refuse(format!("the bias has {len} elements, and {out} needs {}", out.line));
        }
        let (out, [a, b]) = (self.out.kind, self.inputs.map(|input| input.kind));
        let is_known = match self.precision {
            Precision::F64 => [a, b, out] == [Kind::F64; 3],
            Precision::Tf32 => [a, b, out] == [Kind::F32; 3],
            Precision::F32 if a.is_fp8() => b.is_fp8() && out != Kind::F64,
            Precision::F32 => a == b && a != Kind::F64 && [a, Kind::F32].contains(&out),
        };
        if !is_known {
            let precision = self.precision;
            return refuse(format!("{a:?} times {b:?} cannot give {out:?} at {precision:?}"));
        }
        let is_good =
            |scale: View<'_, f32>| scale.len() == 1 && scale.region().address.is_multiple_of(16);
        if !self.inputs.iter().filter_map(|it| it.scale).all(|it| a.is_fp8() && is_good(it)) {
            let why =
                "scales are for 8-bit inputs, and each is one element at a multiple of 16 bytes";
            return refuse(why.into());
        }
        Ok(())
    }

    /// cuBLAS writes column-major, and a row-major `a * b` is a column-major `bᵀ * aᵀ`.
    fn make_column_major(&mut self) {
        if self.out.layout.is_row_major {
            self.inputs.swap(0, 1);
            for operand in self.inputs.iter_mut().chain([&mut self.out]) {
                operand.layout = operand.layout.transposed();
            }
        }
    }

    fn pointers(&self) -> Pointers {
        Pointers {
            bias: self.bias.map(|(bias, _)| bias.address),
            scales: self.inputs.map(|input| input.scale.map(|scale| scale.region().address)),
        }
    }

    fn problem(&self, stream: &Stream, pointers: Pointers) -> Problem {
        // No kernel needs more than 16 bytes.
        let alignment = |address: u64| 1 << (address | 16).trailing_zeros();
        let operands = [&self.inputs[0], &self.inputs[1], &self.out];
        Problem {
            layouts: operands.map(|it| it.layout),
            kinds: operands.map(|it| it.kind),
            alignments: operands.map(|it| alignment(it.region.address)),
            bias_alignment: pointers.bias.map(alignment),
            has_scales: pointers.scales[0].is_some(),
            precision: self.precision,
            activation: self.activation,
            multiprocessors: stream.queue().partition().map_or(0, |green| green.multiprocessors),
            special_factors: self.factors.map(|it| (it == 0.0 || it == 1.0).then_some(it as u8)),
        }
    }
}

impl Blas {
    /// Queues `out = a * b`, with what else `product` asks for. An input that is no batch is used
    /// for each matrix of a batched output.
    ///
    /// | `a` and `b` | `out` | [`Precision`] |
    /// |---|---|---|
    /// | `f16`, or `bf16` | the same, or `f32` | `F32` |
    /// | `f32` | `f32` | `F32` or `Tf32` |
    /// | `f64` | `f64` | `F64` |
    /// | 8-bit, but not both `F8E5M2` | `f16`, `bf16` or `f32` | `F32` |
    ///
    /// 8-bit inputs need compute capability 8.9, a row-major `a` and a column-major `b`, and every
    /// matrix's start and stride at a multiple of 16 bytes.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the shapes, the types or the devices
    ///   disagree.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if cuBLAS has no kernel for it.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room for the workspace.
    /// - [`Other`](crate::ErrorKind::Other) if cuBLAS fails, as it may for a size near `i32::MAX`.
    /// - [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) for a [first call](super#first-calls)
    ///   behind this thread's gate.
    #[doc(alias = "gemm", alias = "cublasGemmEx", alias = "cublasSgemm", alias = "cublasLtMatmul")]
    #[doc(alias = "cublasGemmStridedBatchedEx")]
    pub fn matmul<A: Element, B: Element, T: Float>(
        &self,
        stream: &Stream,
        out: MatrixMut<'_, T>,
        a: Matrix<'_, A>,
        b: Matrix<'_, B>,
        product: Product<'_, T>,
    ) -> Result<()> {
        self.multiply(stream, &mut Call::new("Blas::matmul", out, (a, b), product))
    }

    /// Like [`Blas::matmul`], for the vectors `out = a * x`.
    ///
    /// # Errors
    /// As [`Blas::matmul`], with each vector as a [`Matrix`] of one column.
    #[doc(alias = "gemv", alias = "cublasSgemv")]
    pub fn matvec<'a, A: Element, T: Float>(
        &self,
        stream: &Stream,
        out: impl Into<ViewMut<'a, T>>,
        a: Matrix<'_, A>,
        x: impl Into<View<'a, A>>,
        product: Product<'_, T>,
    ) -> Result<()> {
        let (out, x, column) = (out.into(), x.into(), |len| Layout::column_major(len, 1));
        let (out_layout, x) = (column(out.len()), Matrix::new(x, column(x.len()))?);
        let out = MatrixMut::new(out, out_layout)?;
        self.multiply(stream, &mut Call::new("Blas::matvec", out, (a, x), product))
    }

    fn multiply(&self, stream: &Stream, call: &mut Call<'_>) -> Result<()> {
        library::check_device(call.name, self.device(), stream)?;
        call.check()?;
        if call.out.layout.is_empty() {
            return Ok(());
        }
        call.make_column_major();
        let pointers = call.pointers();
        let problem = call.problem(stream, pointers);
        let plan = self.plan(call.name, &problem, pointers)?;
        // These pointers are part of the description, and other threads share the plan's.
        let own = pointers.any().then(|| Description::new(&problem, pointers)).transpose()?;
        let description = own.as_ref().unwrap_or(&plan.description).raw();
        let workspace = (plan.workspace > 0).then(|| stream.alloc::<u8>(plan.workspace));
        let workspace = workspace.transpose()?;
        let workspace = workspace.as_ref().map(|workspace| workspace.view().region());

        let [a, b] = call.inputs.map(|input| input.region);
        let mut uses: SmallVec<[_; 8]> = smallvec![a.read(), b.read(), call.out.region.write()];
        uses.extend(call.bias.map(|(bias, _)| bias.read()));
        uses.extend(call.inputs.iter().filter_map(|input| Some(input.scale?.region().read())));
        uses.extend(workspace.map(Region::write));

        let singles = call.factors.map(|factor| factor as f32);
        let [alpha, beta] = [0, 1].map(|at| match call.precision {
            Precision::F64 => from_ref(&call.factors[at]).cast::<c_void>(),
            Precision::F32 | Precision::Tf32 => from_ref(&singles[at]).cast(),
        });
        let ([a_layout, b_layout, out_layout], out) = (plan.layouts(), call.out.region.address);
        // A product, and perhaps a reset of counters before it and a reduction or an epilogue after.
        let load = super::kernels(2 + usize::from(plan.workspace > 0));
        let operation = Operation { load, ..Operation::new(call.name) };
        let has_run = plan.has_run.load(Relaxed);
        // SAFETY: each layout fits its view, the bias and the scales have the lengths that cuBLAS
        // reads, the plan is for these types and alignments, and all of it is among the uses.
        library::enqueue(stream, operation, &uses, has_run, &|raw| unsafe {
            library!(cublasLtMatmul(
                self.shared.for_products.as_lt(),
                description,
                alpha,
                a.address as _,
                a_layout,
                b.address as _,
                b_layout,
                beta,
                out as _,
                out_layout,
                out as _,
                out_layout,
                &plan.algorithm,
                workspace.map_or(null_mut(), |workspace| workspace.address as _),
                plan.workspace,
                raw
            ))
        })?;
        if !has_run {
            plan.has_run.store(true, Relaxed);
        }
        Ok(())
    }
}
