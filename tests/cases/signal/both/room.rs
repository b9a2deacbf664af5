//! A gate has room for as much work of each kind as `Gate` documents, and refuses more. A call that
//! blocks instead never returns, so the time limit is these cases' check too.

use cuda_rt::{DeviceBuffer, Error, ErrorKind, Graph, HostSignal, MemOp, Result, Stream};
use cuda_tests::Case;
use cuda_tests::rig::{ROOM, creations_wait, rig};
use cuda_tests::sequence::Kernels;

pub fn cases() -> Vec<Case> {
    let case = |round: &'static Round| {
        let fill = move || Ok(fill_room(round, ROOM).map(drop)?);
        creations_wait(Case::in_module(module_path!(), "is_filled_with", fill).variant(round.name))
    };
    ROUNDS.iter().map(case).collect()
}

/// What a round of work has to work with.
struct Scene {
    streams: [Stream; 2],
    kernels: Kernels,
    /// Each launch stirs it.
    counter: DeviceBuffer<u32>,
    launches: usize,
    scratch: DeviceBuffer<u32>,
    signal: HostSignal<u32>,
    graph: Option<Graph>,
    launches_in_graph: usize,
}

type Work = fn(&mut Scene) -> Result<()>;

impl Scene {
    fn launch_on(&mut self, stream: usize) -> Result<()> {
        self.kernels.stir(&self.streams[stream], self.counter.view_mut(), 1)?;
        self.launches += 1;
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        self.launch_on(0)
    }

    fn fill(&mut self, len: usize) -> Result<()> {
        self.streams[0].fill(self.scratch.slice_mut(..len)?, 1)
    }

    fn upload(&mut self) -> Result<()> {
        self.streams[0].upload_into(self.scratch.slice_mut(..1)?, &[1])
    }

    fn write_signal(&mut self) -> Result<()> {
        self.streams[0].mem_op(MemOp::write(&self.signal, 1))
    }

    fn callback(&mut self) -> Result<()> {
        self.streams[0].callback(|| ())
    }

    fn capture(&mut self, work: Work) -> Result<()> {
        let stream = self.streams[0].clone();
        self.graph = Some(stream.capture(|_| work(self))?.0);
        self.launches_in_graph = std::mem::take(&mut self.launches);
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        self.streams[0].replay(self.graph.as_ref().expect("the round has a graph"))?;
        self.launches += self.launches_in_graph;
        Ok(())
    }

    fn repeat(&mut self, count: usize, work: Work) -> Result<()> {
        (0..count).try_for_each(|_| work(self))
    }
}

/// Work that is repeated until it is refused.
pub(super) struct Round {
    name: &'static str,
    /// How many operations the first round counts as.
    first: usize,
    /// The same for each later round.
    later: usize,
    /// The graph that `work` replays.
    captured: Option<Work>,
    work: Work,
}

const fn eager(name: &'static str, operations: usize, work: Work) -> Round {
    Round { name, first: operations, later: operations, captured: None, work }
}

const fn replayed(name: &'static str, nodes: usize, captured: Work) -> Round {
    Round { captured: Some(captured), ..eager(name, 4 + nodes, Scene::replay) }
}

pub(super) static ROUNDS: [Round; 13] = [
    eager("launches", 1, Scene::launch),
    eager("fills", 1, |scene| scene.fill(64)),
    eager("uploads", 1, Scene::upload),
    eager("signal_writes", 1, Scene::write_signal),
    eager("two_streams_in_turn", 1, |scene| scene.launch().and_then(|()| scene.launch_on(1))),
    Round { later: 1, ..eager("callbacks", 16, Scene::callback) },
    eager("launches_and_callbacks", 17, |scene| scene.launch().and_then(|()| scene.callback())),
    Round {
        captured: Some(Scene::launch),
        ..eager("replays_and_callbacks", 21, |scene| scene.replay().and_then(|()| scene.callback()))
    },
    replayed("replays_of_100_launches", 100, |scene| scene.repeat(100, Scene::launch)),
    replayed("replays_of_1000_launches", 1000, |scene| scene.repeat(1000, Scene::launch)),
    replayed("replays_of_small_fills", 20, |scene| {
        scene.repeat(10, |scene| scene.fill(1024).and_then(|()| scene.launch()))
    }),
    replayed("replays_of_large_fills", 20, |scene| {
        scene.repeat(10, |scene| scene.fill(2048).and_then(|()| scene.launch()))
    }),
    replayed("replays_of_signal_writes", 3, |scene| {
        scene.launch()?;
        scene.write_signal()?;
        scene.launch()
    }),
];

/// Checks that a gate takes the rounds that fit in `room`, and that they all run. Returns the refusal.
pub(super) fn fill_room(round: &Round, room: usize) -> Result<Error> {
    let (device, streams, kernels) = rig()?;
    let stream = streams[0].clone();
    let mut scene = Scene {
        counter: stream.zeros(1)?,
        launches: 0,
        scratch: stream.zeros(2048)?,
        signal: HostSignal::new(&device, 0)?,
        graph: None,
        launches_in_graph: 0,
        streams,
        kernels,
    };
    if let Some(work) = round.captured {
        scene.capture(work)?;
    }

    let gate = stream.gate()?;
    let fitting = room.checked_sub(round.first).map_or(0, |left| 1 + left / round.later);
    scene.repeat(fitting, round.work)?;
    let refusal = (round.work)(&mut scene).expect_err(round.name);
    assert_eq!(refusal.kind(), ErrorKind::WouldDeadlock, "{refusal}");
    assert!(refusal.to_string().contains(&format!("room for {room} operations")), "{refusal}");
    gate.open();

    (round.work)(&mut scene)?;
    let expected = (0..scene.launches).fold(0u32, |value, _| value.wrapping_mul(5).wrapping_add(1));
    assert_eq!(stream.download(&scene.counter)?, [expected], "{}", round.name);
    device.synchronize()?;
    Ok(refusal)
}
