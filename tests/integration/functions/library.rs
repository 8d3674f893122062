//! Libraries, instantiation and the handle cache.

use std::collections::HashSet;
use std::sync::Mutex;

use tensorcast::{Code, ComputePool, DType, Optimizer, Tensor};

use super::*;
use crate::support::*;

fn from_tensorflow(runtime: &Runtime) -> Library {
    let library = runtime.new_library();
    library.add_proto(&std::fs::read(fixture("models/library.pb")).unwrap()).unwrap();
    library
}

#[tokio::test]
async fn a_template_is_instantiated_for_each_type() {
    let runtime = cpus(2).start().await.unwrap();
    let library = from_tensorflow(&runtime);
    assert_eq!(library.names(), ["by_name", "twice"]);
    let twice = |dtype: DType| library.instantiate("twice").attr("T", dtype);
    let (floats, integers) = (twice(DType::F32).await.unwrap(), twice(DType::I64).await.unwrap());
    assert_eq!(
        floats.call_positional([Tensor::scalar(1.5f32)]).await.unwrap()[0],
        Tensor::scalar(3.0f32)
    );
    assert_eq!(apply(&integers, 4).await.unwrap(), 8);
    assert_fails(apply(&floats, 4).await, Code::InvalidArgument, &["float32, not int64"]);
    assert_fails(
        floats.call_positional([Tensor::scalar(1.5f32), Tensor::scalar(1.5f32)]).await,
        Code::InvalidArgument,
        &["2 inputs"],
    );
    assert_fails(floats.call_positional::<Tensor>([]).await, Code::InvalidArgument, &["no value"]);

    // A call by name ignores the devices inside, and so does a single-device instance.
    assert_eq!(device_of(&floats.placement().await.unwrap(), "sum"), "CPU:1");
    for function in [library.instantiate("by_name"), twice(DType::I32).single_device()] {
        assert_eq!(devices_of(&function.await.unwrap().placement().await.unwrap()), ["CPU:0"]);
    }
}

#[tokio::test]
async fn mistakes_in_an_instantiation_are_named() {
    let runtime = runtime().await;
    let library = from_tensorflow(&runtime);
    let by_name = || library.instantiate("by_name");
    for (instance, code, mention) in [
        (library.instantiate("thrice"), Code::NotFound, "\"by_name\", \"twice\""),
        (library.instantiate("twice"), Code::NotFound, "attribute \"T\""),
        (library.instantiate("twice").attr("T", 1), Code::InvalidArgument, "expected a type"),
        (by_name().device("CPU:9"), Code::InvalidArgument, "no device matches"),
        (by_name().input_devices(["", ""]), Code::InvalidArgument, "2 input devices"),
        (by_name().input_devices(["/device:CPU"]), Code::InvalidArgument, "one device"),
        (by_name().output_devices(["CPU:9"]), Code::InvalidArgument, "CPU:9 is not serving"),
        (by_name().variable("x", "v"), Code::InvalidArgument, "no resource argument"),
        (unary(&runtime, |f, x| f.op("Nonsense", x).output()), Code::Unimplemented, "Nonsense"),
        (unary(&runtime, |f, x| f.call("absent", x).output()), Code::NotFound, "\"absent\""),
        (
            unary(&runtime, |f, x| f.op("Neg", x).finish().output(1)),
            Code::InvalidArgument,
            "outputs",
        ),
    ] {
        assert_fails(instance.await, code, &["cannot instantiate", mention]);
    }
}

#[tokio::test]
async fn a_name_has_one_function_and_a_variable_one_initial_value() {
    let runtime = runtime().await;
    let library = from_tensorflow(&runtime);
    let add = |name: &str, initial: i64| {
        let mut f = FunctionBuilder::new(name);
        f.variable::<i64>("v", Tensor::scalar(initial));
        library.add(f.finish().unwrap())
    };
    add("first", 1).and(add("first", 1)).and(add("second", 1)).unwrap();
    assert_fails(add("third", 2), Code::AlreadyExists, &["variable \"v\""]);
    assert_fails(add("twice", 1), Code::AlreadyExists, &["\"twice\""]);
    assert_fails(add("Relu", 1), Code::InvalidArgument, &["is an op"]);
    assert_fails(library.add_proto(b"\x0a\xff"), Code::DataLoss, &["FunctionDefLibrary"]);
    assert_eq!(library.names(), ["by_name", "first", "second", "twice"]);
}

#[tokio::test]
async fn equal_instantiations_share_a_handle() {
    let runtime = cpus(2).start().await.unwrap();
    let library = from_tensorflow(&runtime);
    let twice = || library.instantiate("twice").attr("T", DType::F32);
    let (first, second) = tokio::try_join!(twice(), twice()).unwrap();
    assert!(first == second && first == twice().await.unwrap());
    for other in [
        twice().attr("T", DType::F64),
        twice().attr("unused", true),
        twice().device("CPU:1"),
        twice().soft_placement(false),
        twice().single_device(),
        twice().input_devices(["CPU:0"]),
        twice().output_devices(["CPU:0"]),
        twice().optimizer(Optimizer::none()),
        twice().state_handle("mine"),
    ] {
        assert_ne!(other.await.unwrap(), first);
    }
}

#[tokio::test]
async fn a_models_library_has_its_functions_and_shares_its_variables() {
    let (_runtime, model) = toolbox().await;
    let library = model.library().await.unwrap();
    let name =
        library.names().into_iter().find(|name| name.starts_with("__inference_add_")).unwrap();
    let resource = "readvariableop_resource";
    assert_fails(library.instantiate(&name).await, Code::InvalidArgument, &["needs a variable"]);
    let error = library.instantiate(&name).await.unwrap_err();
    let argument = error.message().split('"').find(|part| part.ends_with(resource)).unwrap();
    let add = library.instantiate(&name).variable(argument, "count").await.unwrap();
    call(&add, 5).await.unwrap();
    assert_eq!(model.variables().get("count").await.unwrap(), Tensor::scalar(15i64));

    let mixed = define(&library, "mixed", |f, x| {
        let (scale, count) = (f.existing_variable::<f32>("scale"), f.existing_variable("count"));
        f.assign(count, x);
        let scale = f.read(scale);
        f.cast(scale)
    });
    assert_eq!(call(&mixed.await.unwrap(), 7).await.unwrap()[0], vec![1i64, 2, 3].into());
    assert_eq!(scalar(&model.signature("count").unwrap().call::<&str>([]).await.unwrap()[0]), 7);
    let thaw = define(&library, "thaw", |f, x| {
        let (scale, value) = (f.existing_variable::<f32>("scale"), f.cast(x));
        f.assign(scale, value);
        x
    });
    assert_fails(thaw.await, Code::FailedPrecondition, &["\"scale\"", "constants"]);
}

#[tokio::test]
async fn variables_can_be_read_set_and_reset() {
    let (_runtime, model) = toolbox().await;
    let variables = model.variables();
    let count =
        async || scalar(&model.signature("count").unwrap().call::<&str>([]).await.unwrap()[0]);
    assert_eq!(variables.get("scale").await.unwrap(), vec![1.0f32, 2.0, 3.0].into());
    variables.set("count", Tensor::scalar(3i64)).await.unwrap();
    assert_eq!(count().await, 3);
    variables.reset().await.unwrap();
    assert_eq!(count().await, 10);
    for (name, value, code) in [
        ("count", Tensor::scalar(3i32), Code::InvalidArgument),
        ("count", vec![3i64].into(), Code::InvalidArgument),
        ("scale", vec![0.0f32; 3].into(), Code::FailedPrecondition),
        ("cuont", Tensor::scalar(3i64), Code::NotFound),
    ] {
        assert_fails(variables.set(name, value).await, code, &[name]);
    }
}

#[tokio::test]
async fn runtimes_can_share_a_compute_pool() {
    let threads = Arc::new(Mutex::new(Vec::new()));
    let note = |threads: Arc<Mutex<Vec<_>>>| {
        move || threads.lock().unwrap().push(std::thread::current().id())
    };
    let setup = note(threads.clone());
    let pool = ComputePool::with_setup(1, move |_| setup()).unwrap();
    for _ in 0..2 {
        let run = note(threads.clone());
        let kernel = move |inputs: &[Tensor]| {
            run();
            Ok(inputs.to_vec())
        };
        let runtime =
            cpus(1).compute_pool(pool.clone()).kernel("CPU", "Neg", kernel).start().await.unwrap();
        apply(&unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap(), 1).await.unwrap();
        runtime.shutdown().await;
    }
    let threads = threads.lock().unwrap();
    assert_eq!((threads.len(), HashSet::<_>::from_iter(&*threads).len()), (3, 1));
    assert_fails(ComputePool::new(0), Code::InvalidArgument, &["from 1 to 1024"]);
}
