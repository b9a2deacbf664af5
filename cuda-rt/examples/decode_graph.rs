//! The decoding loop of a toy model. One function of 98 small kernels runs eagerly, and then as a
//! graph, with identical results.

use cuda_rt::{Device, DeviceBuffer, Kernel, LaunchConfig, Module, Result, Stream, nvrtc};

const SOURCE: &str = r#"
// Each runs as one block, with a thread for each element.
#define I threadIdx.x
#define WIDTH blockDim.x

extern "C" __global__ void embed(float *x, const unsigned *token, const unsigned *position) {
    x[I] = sinf((*token + 1.0f) * (I + 1.0f)) + cosf(*position * 0.37f * I);
}

extern "C" __global__ void normalize(float *y, const float *x) {
    float squares = 0;
    for (unsigned j = 0; j < WIDTH; j++) squares += x[j] * x[j];
    y[I] = x[I] * rsqrtf(squares / WIDTH + 1e-6f);
}

extern "C" __global__ void project(float *y, const float *weights, const float *x) {
    float sum = 0;
    for (unsigned j = 0; j < WIDTH; j++) sum += weights[j * WIDTH + I] * x[j];
    y[I] = tanhf(sum);
}

extern "C" __global__ void accumulate(float *x, const float *y) { x[I] += y[I]; }

extern "C" __global__ void choose(unsigned *token, const float *logits) {
    unsigned best = 0;
    for (unsigned j = 1; j < WIDTH; j++) if (logits[j] > logits[best]) best = j;
    if (I == 0) *token = best;
}"#;

const WIDTH: usize = 64;
const LAYERS: usize = 32;
const STEPS: u32 = 50;

struct Model {
    kernels: [Kernel; 5],
    layers: Vec<DeviceBuffer<f32>>,
}

impl Model {
    fn new(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        let module = Module::load(device, nvrtc::Program::new(SOURCE).compile(device)?)?;
        let [a, b, c, d, e] = ["embed", "normalize", "project", "accumulate", "choose"]
            .map(|name| module.kernel(name));
        let weights: Vec<_> =
            (0..LAYERS * WIDTH * WIDTH).map(|at| (at as f64).powi(2).sin() as f32 / 8.0).collect();
        let layers = weights.chunks(WIDTH * WIDTH).map(|layer| stream.upload(layer));
        Ok(Self { kernels: [a?, b?, c?, d?, e?], layers: layers.collect::<Result<_>>()? })
    }

    /// Replaces `token` with the next one, and returns the logits. It knows nothing of graphs.
    fn step(
        &self,
        stream: &Stream,
        token: &mut DeviceBuffer<u32>,
        position: &DeviceBuffer<u32>,
    ) -> Result<DeviceBuffer<f32>> {
        let [embed, normalize, project, accumulate, choose] = &self.kernels;
        let config = LaunchConfig::new(1, WIDTH);
        let mut x = stream.alloc::<f32>(WIDTH)?;
        // SAFETY: the vectors have `WIDTH` elements, the weights its square, and the rest one.
        unsafe {
            stream.launch(embed, config, (&mut x, &*token, position))?;
            for weights in &self.layers {
                let (mut unit, mut y) = (stream.alloc::<f32>(WIDTH)?, stream.alloc::<f32>(WIDTH)?);
                stream.launch(normalize, config, (&mut unit, &x))?;
                stream.launch(project, config, (&mut y, weights, &unit))?;
                stream.launch(accumulate, config, (&mut x, &y))?;
            }
            stream.launch(choose, config, (token, &x))?;
        }
        Ok(x)
    }
}

fn main() -> Result<()> {
    let stream = Stream::new(&Device::new(0)?)?;
    let model = Model::new(&stream)?;
    // A graph fixes the arguments that go by value, so what changes between steps is in a buffer.
    let (mut token, mut position) = (stream.zeros(1)?, stream.zeros(1)?);

    let mut eager = Vec::new();
    for step in 0..STEPS {
        stream.fill(&mut position, step)?;
        let logits = model.step(&stream, &mut token, &position)?;
        eager.push((stream.download(&token)?[0], stream.download(&logits)?));
    }

    let (graph, logits) = stream.capture(|stream| model.step(stream, &mut token, &position))?;
    drop(model); // The graph keeps the weights and the kernels.
    stream.fill(&mut token, 0)?;
    let mut replayed = Vec::new();
    for step in 0..STEPS {
        stream.fill(&mut position, step)?;
        stream.replay(&graph)?;
        replayed.push((stream.download(&token)?[0], stream.download(&logits)?));
    }

    assert!(replayed == eager, "the graph's results differ");
    assert!(eager.iter().any(|(token, _)| *token != eager[0].0), "the model repeats one token");
    let nodes = graph.node_counts()?.total;
    assert_eq!(nodes, 3 * LAYERS + 2);
    println!("{STEPS} steps of {nodes} kernels are identical, eagerly and as a graph");
    Ok(())
}
