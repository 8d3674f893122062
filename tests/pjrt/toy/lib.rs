//! A PJRT plugin with two devices of 1 MiB, which can add and multiply `float32` arrays of one shape.
//!
//! It shares no definitions with tensorcast. An argument struct is read as machine words, numbered
//! from the first field after the common header, as `pjrt_c_api.h` lays them out.
//!
//! `TOY_VERSION=1.0` and `TOY_FUNCTIONS=20` spoil its table, and with `TOY_GPU` it passes for XLA's
//! plugin for GPUs. The client option `fail` refuses the client, and `no_compiler` every program.
//!
//! A first element of -13 fails a run through its event, one of -14 loses the device, and one of -15 holds
//! the run until the next compilation for its device. One of -16 kills the first device as a card dies:
//! that run and all its later copies fail with `INTERNAL`. One of -17 does so just after the run.

mod program;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use program::Program;

const MEMORY: usize = 1 << 20;
const F32: usize = 11;

struct Error(usize, String);
type Outcome = Result<(), Error>;

struct Client {
    devices: [Device; 2],
    list: [usize; 2],
    /// The options that it was given, as text.
    options: String,
}

struct Device {
    id: usize,
    card: Arc<Card>,
    compilations: Arc<(Mutex<usize>, Condvar)>,
    attributes: Vec<[usize; 7]>,
}

#[derive(Default)]
struct Card {
    in_use: AtomicUsize,
    is_dead: AtomicBool,
}

impl Card {
    fn check(&self) -> Outcome {
        match self.is_dead.load(SeqCst) {
            true => Err(Error(13, "the toy's card has died".to_owned())),
            false => Ok(()),
        }
    }
}

type Executable = (Program, &'static Device);

struct Buffer {
    dims: Vec<usize>,
    values: Vec<f32>,
    card: Arc<Card>,
}

impl Buffer {
    fn give(dims: &[usize], values: Vec<f32>, card: &Arc<Card>) -> usize {
        card.in_use.fetch_add(size_of_val(&values[..]), SeqCst);
        give(Self { dims: dims.to_vec(), values, card: card.clone() })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.card.in_use.fetch_sub(size_of_val(&self.values[..]), SeqCst);
    }
}

/// Its work is done on another thread, once someone waits for it.
struct Event(Option<Box<dyn FnOnce() -> Outcome + Send>>);

fn give<T>(object: T) -> usize {
    Box::into_raw(Box::new(object)) as usize
}

fn event(work: impl FnOnce() -> Outcome + Send + 'static) -> usize {
    give(Event(Some(Box::new(work))))
}

fn object<'a, T>(address: usize) -> &'a mut T {
    // SAFETY: the host passes only addresses that are valid for what the header says.
    unsafe { &mut *(address as *mut T) }
}

fn items<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: as for `object`.
    if len == 0 {
        &mut []
    } else {
        unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) }
    }
}

fn destroy<T>(address: usize) {
    // SAFETY: it came from `give`, and the host destroys each object once.
    drop((address != 0).then(|| unsafe { Box::from_raw(address as *mut T) }));
}

fn text(words: &[usize]) -> &str {
    str::from_utf8(items(words[0], words[1])).unwrap()
}

fn lend<T>(words: &mut [usize], items: &[T]) {
    words[..2].copy_from_slice(&[items.as_ptr() as usize, items.len()]);
}

fn named(name: &'static str, kind: usize, value: usize, len: usize) -> [usize; 7] {
    [56, 0, name.as_ptr() as usize, name.len(), kind, value, len]
}

fn create_client(options: &[[usize; 7]]) -> Result<usize, Error> {
    let show = |option: &[usize; 7]| {
        let value = match option[4] as u32 {
            0 => format!("{:?}", text(&option[5..])),
            1 => (option[5] as i64).to_string(),
            2 => format!("{:?}", items::<i64>(option[5], option[6])),
            3 => format!("{:?}", f32::from_bits(option[5] as u32)),
            _ => (option[5] as u8 != 0).to_string(),
        };
        format!("{}={value}", text(&option[2..]))
    };
    let options = Vec::from_iter(options.iter().map(show)).join(" ");
    if options.contains("fail") {
        return Err(Error(9, "the toy's driver is missing".to_owned()));
    }
    static COORDINATES: [[i64; 2]; 2] = [[0, 0], [0, 1]];
    let device = |id: usize| {
        let bus = ["0000:01:00.0", "0000:02:00.0"][id];
        let attributes = vec![
            named("pci_bus_id", 0, bus.as_ptr() as usize, bus.len()),
            named("numa_node", 1, id, 1),
            named("coordinates", 2, COORDINATES[id].as_ptr() as usize, 2),
            named("gigahertz", 3, 1.5f32.to_bits() as usize, 1),
            named("is_toy", 4, 1, 1),
            named("of_a_later_kind", 99, 0, 1),
        ];
        Device { id, card: Arc::default(), compilations: Arc::default(), attributes }
    };
    let address = give(Client { devices: [0, 1].map(device), list: [0; 2], options });
    let client = object::<Client>(address);
    client.list = client.devices.each_ref().map(|device| std::ptr::from_ref(device) as usize);
    Ok(address)
}

fn execute(words: &mut [usize]) {
    let (program, Device { id, card, compilations, .. }) = object::<Executable>(words[0]);
    let arguments = items::<usize>(*object(words[2]), words[4]).iter();
    let arguments = Vec::from_iter(arguments.map(|&buffer| &*object::<Buffer>(buffer)));
    let results = program.run(arguments.iter().map(|buffer| buffer.values.clone()).collect());
    for (output, values) in items(*object(words[5]), results.len()).iter_mut().zip(results) {
        *output = Buffer::give(&arguments[0].dims, values, card);
    }
    let (first, compilations) = (arguments[0].values[0], compilations.clone());
    let (card, is_mortal) = (card.clone(), *id == 0);
    let before = *compilations.0.lock().unwrap();
    *object(words[6]) = event(move || match first {
        -13.0 => Err(Error(13, "the toy has tripped".to_owned())),
        -14.0 => Err(Error(14, "the toy has fallen off the bus".to_owned())),
        -15.0 => {
            let (count, changed) = &*compilations;
            drop(changed.wait_while(count.lock().unwrap(), |count| *count == before));
            Ok(())
        }
        -16.0 | -17.0 if is_mortal => {
            card.is_dead.store(true, SeqCst);
            if first == -16.0 { card.check() } else { Ok(()) }
        }
        _ => card.check(),
    });
}

fn serve(function: usize, words: &mut [usize]) -> Outcome {
    match function {
        0 => destroy::<Error>(words[0]),
        1 => {
            let error = object::<Error>(words[0]);
            lend(&mut words[1..], error.1.as_bytes());
        }
        2 => words[1] = object::<Error>(words[0]).0,
        3 | 40 => {}
        5 => destroy::<Event>(words[0]),
        9 => {
            let (work, context) = (object::<Event>(words[0]).0.take().unwrap(), words[2]);
            let callback = *object::<extern "C" fn(usize, usize)>(&raw const words[1] as usize);
            std::thread::spawn(move || callback(work().err().map_or(0, give), context));
        }
        10 => words[6] = create_client(items(words[0], words[1]))?,
        11 => destroy::<Client>(words[0]),
        12 => lend(&mut words[1..], b"toy"),
        14 | 16 => {
            let Client { options, list, .. } = object(words[0]);
            if function == 14 {
                lend(&mut words[1..], options.as_bytes())
            } else {
                lend(&mut words[1..], list)
            }
        }
        20 => {
            if object::<Client>(words[0]).options.contains("no_compiler") {
                return Err(Error(5, "the toy has no assembler".to_owned()));
            }
            let module = text(&items(words[1], 4)[2..]);
            let program =
                Program::parse(module).map_err(|op| Error(12, format!("the toy lacks {op}")))?;
            // The options end with the id of the device.
            let id = usize::from(*items::<u8>(words[2], words[3]).last().unwrap());
            let device = &object::<Client>(words[0]).devices[id];
            *device.compilations.0.lock().unwrap() += 1;
            device.compilations.1.notify_all();
            words[4] = give::<Executable>((program, device));
        }
        22 if words[2] as u32 as usize == F32 => {
            let dims = items::<usize>(words[3], words[4]);
            let values = items(words[1], dims.iter().product()).to_vec();
            words[12] = Buffer::give(dims, values, &object::<Device>(words[8]).card);
            words[11] = event(|| Ok(()));
        }
        23 => words[1] = object::<Device>(words[0]).id,
        25 => {
            let attributes = &object::<Device>(words[0]).attributes;
            (words[1], words[2]) = (attributes.len(), attributes.as_ptr() as usize);
        }
        26 => lend(&mut words[1..], b"Toy 1000"),
        29 | 51 => words[1] = words[0],
        34 => {
            (words[1], words[8], words[9]) =
                (object::<Device>(words[0]).card.in_use.load(SeqCst), MEMORY, 1)
        }
        44 => words[1] = object::<Executable>(words[0]).0.results.len(),
        50 => destroy::<Executable>(words[0]),
        55 => execute(words),
        58 => destroy::<Buffer>(words[0]),
        59 => words[1] = F32,
        60 => {
            let buffer = object::<Buffer>(words[0]);
            lend(&mut words[1..], &buffer.dims);
        }
        70 => {
            let Buffer { values, card, .. } = object(words[0]);
            let (values, card, to, bytes) = (values.clone(), card.clone(), words[2], words[3]);
            words[4] = event(move || {
                items(to, bytes / 4).copy_from_slice(&values);
                card.check()
            });
        }
        _ => return Err(Error(12, format!("the toy lacks function {function}"))),
    }
    Ok(())
}

extern "C" fn function<const INDEX: usize>(arguments: usize) -> usize {
    let words = items(arguments, *object::<usize>(arguments) / 8);
    serve(INDEX, &mut words[2..]).err().map_or(0, give)
}

/// The entry point of every PJRT plugin.
#[unsafe(no_mangle)]
pub extern "C" fn GetPjrtApi() -> *const usize {
    static TABLE: OnceLock<Vec<usize>> = OnceLock::new();
    let table = TABLE.get_or_init(|| {
        let setting = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
        let (version, functions) = (setting("TOY_VERSION", "0.81"), setting("TOY_FUNCTIONS", "73"));
        let [major, minor] = [0, 1].map(|at| version.split('.').nth(at).unwrap().parse::<usize>().unwrap());
        let mut table = vec![8 * (5 + functions.parse::<usize>().unwrap()), 0, 24, 0, major | minor << 32];
        table.resize(5 + 73, 0);
        if std::env::var_os("TOY_GPU").is_some() {
            // Two extensions, of which the second is that for a GPU's custom calls.
            table[1] = give([24, 4, give([24usize, 0, 0])]);
        }
        macro_rules! provide {
            ($($index:literal)+) => { $(table[5 + $index] = function::<$index> as *const () as usize;)+ };
        }
        provide!(0 1 2 3 5 9 10 11 12 14 16 20 22 23 25 26 29 34 40 44 50 51 55 58 59 60 70);
        table
    });
    table.as_ptr()
}
