//! The names of the fields that the binary decoder reads.

use Kind::{Bool, Bytes, DataType, Double, Float, Message, Unread};

/// How deep the binary decoder lets messages nest.
pub const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy)]
pub enum Kind {
    Message(&'static Schema),
    Bytes,
    /// An integer within a range.
    Int {
        min: i64,
        max: u64,
    },
    Float,
    Double,
    Bool,
    DataType,
    /// The kind of a composite tensor.
    SpecClass,
    /// A field that text may give only once. A second value is most likely a missing brace.
    Once(&'static Kind),
    /// A field that is checked for syntax, and dropped.
    Unread,
}

pub const I32: Kind = Kind::Int { min: i32::MIN as i64, max: i32::MAX as u64 };
pub const I64: Kind = Kind::Int { min: i64::MIN, max: i64::MAX as u64 };

pub struct Schema {
    pub fields: &'static [(&'static str, u32, Kind)],
    /// Whether every field is listed, so that any other field is a typo. Typos matter in the
    /// messages that people write by hand.
    pub is_complete: bool,
}

impl Schema {
    pub fn kind_of(&self, tag: u32) -> Kind {
        match self.fields.iter().find(|field| field.1 == tag).map_or(Unread, |field| field.2) {
            Kind::Once(kind) => *kind,
            kind => kind,
        }
    }
}

macro_rules! schemas {
    ($($name:ident $complete:literal { $($field:tt = $tag:literal $kind:expr),* $(,)? })+) => {$(
        pub static $name: Schema = Schema {
            fields: &[$((stringify!($field), $tag, $kind)),*],
            is_complete: $complete,
        };
    )+};
}

macro_rules! map_of {
    ($value:expr) => {{
        static ENTRY: Schema =
            Schema { fields: &[("key", 1, Bytes), ("value", 2, $value)], is_complete: true };
        Message(&ENTRY)
    }};
}

#[cfg(feature = "server")]
pub(super) use map_of;
pub(super) use schemas;

schemas! {
    UNREAD false {}

    GRAPH_DEF true {
        node = 1 Message(&NODE), library = 2 Message(&LIBRARY), versions = 4 Message(&VERSIONS),
        version = 3 Unread, debug_info = 5 Unread,
    }
    VERSIONS false { producer = 1 I32 }
    NODE true {
        name = 1 Bytes, op = 2 Bytes, input = 3 Bytes, device = 4 Bytes,
        attr = 5 map_of!(Message(&ATTR)), experimental_debug_info = 6 Unread,
        experimental_type = 7 Unread,
    }
    LIBRARY false { function = 1 Message(&FUNCTION) }
    FUNCTION false {
        signature = 1 Message(&OP), node_def = 3 Message(&NODE), ret = 4 map_of!(Bytes),
        attr = 5 map_of!(Message(&ATTR)), control_ret = 6 map_of!(Bytes),
    }
    OP false {
        name = 1 Bytes, input_arg = 2 Message(&ARG), output_arg = 3 Message(&ARG),
        attr = 4 Message(&ATTR_DEF),
        is_stateful = 17 Bool, control_output = 20 Bytes,
    }
    ATTR_DEF false { name = 1 Bytes }
    ARG false {
        name = 1 Bytes, type = 3 DataType, type_attr = 4 Bytes, number_attr = 5 Bytes,
        type_list_attr = 6 Bytes,
    }
    ATTR true {
        list = 1 Message(&LIST), s = 2 Bytes, i = 3 I64, f = 4 Float, b = 5 Bool,
        type = 6 DataType, shape = 7 Message(&SHAPE), tensor = 8 Message(&TENSOR),
        placeholder = 9 Bytes, func = 10 Message(&FUNCTION_REF),
    }
    LIST true {
        s = 2 Bytes, i = 3 I64, f = 4 Float, b = 5 Bool, type = 6 DataType,
        shape = 7 Message(&SHAPE), tensor = 8 Message(&TENSOR), func = 9 Message(&FUNCTION_REF),
    }
    FUNCTION_REF true { name = 1 Bytes, attr = 2 map_of!(Message(&ATTR)) }
    SHAPE true { dim = 2 Message(&DIM), unknown_rank = 3 Bool }
    DIM true { size = 1 I64, name = 2 Unread }
    TENSOR true {
        dtype = 1 DataType, tensor_shape = 2 Message(&SHAPE), version_number = 3 Unread,
        tensor_content = 4 Bytes, float_val = 5 Float, double_val = 6 Double, int_val = 7 I32,
        string_val = 8 Bytes, scomplex_val = 9 Float, int64_val = 10 I64, bool_val = 11 Bool,
        dcomplex_val = 12 Double, half_val = 13 I32, resource_handle_val = 14 Unread,
        variant_val = 15 Unread, uint32_val = 16 Kind::Int { min: 0, max: u32::MAX as u64 },
        uint64_val = 17 Kind::Int { min: 0, max: u64::MAX }, float8_val = 18 Bytes,
    }

    SAVED_MODEL true { saved_model_schema_version = 1 Unread, meta_graphs = 2 Message(&META_GRAPH) }
    META_GRAPH false {
        meta_info_def = 1 Message(&META_INFO), graph_def = 2 Message(&GRAPH_DEF),
        saver_def = 3 Message(&SAVER), collection_def = 4 map_of!(Message(&COLLECTION)),
        signature_def = 5 map_of!(Message(&SIGNATURE)), asset_file_def = 6 Message(&ASSET),
        object_graph_def = 7 Message(&OBJECT_GRAPH),
    }
    OBJECT_GRAPH false {
        nodes = 1 Message(&OBJECT), concrete_functions = 2 map_of!(Message(&CONCRETE_FUNCTION)),
    }
    OBJECT false { children = 1 Message(&REFERENCE) }
    REFERENCE false { node_id = 1 I32, local_name = 2 Bytes }
    CONCRETE_FUNCTION false { bound_inputs = 2 I32 }
    META_INFO false { tags = 4 Bytes, tensorflow_version = 5 Bytes }
    SAVER false { filename_tensor_name = 1 Bytes, restore_op_name = 3 Bytes }
    COLLECTION false { node_list = 1 Message(&NODE_LIST), any_list = 5 Message(&ANY_LIST) }
    ANY_LIST false { value = 1 Message(&ANY) }
    NODE_LIST false { value = 1 Bytes }
    SIGNATURE false {
        inputs = 1 map_of!(Message(&TENSOR_INFO)), outputs = 2 map_of!(Message(&TENSOR_INFO)),
        method_name = 3 Bytes, defaults = 4 map_of!(Message(&TENSOR)),
    }
    TENSOR_INFO false {
        name = 1 Bytes, dtype = 2 DataType, tensor_shape = 3 Message(&SHAPE),
        coo_sparse = 4 Message(&COO_SPARSE), composite_tensor = 5 Message(&COMPOSITE),
    }
    COO_SPARSE true {
        values_tensor_name = 1 Bytes, indices_tensor_name = 2 Bytes,
        dense_shape_tensor_name = 3 Bytes,
    }
    COMPOSITE true { type_spec = 1 Message(&TYPE_SPEC), components = 2 Message(&TENSOR_INFO) }
    TYPE_SPEC false { type_spec_class = 1 Kind::SpecClass }
    ASSET false { tensor_info = 1 Message(&TENSOR_INFO), filename = 2 Bytes }
}

/// An `Any`'s value is either bytes, or spelled out under the name of its type.
static ANY: Schema = Schema {
    fields: &[
        ("value", 2, Bytes),
        ("type.googleapis.com/tensorflow.AssetFileDef", 2, Message(&ASSET)),
    ],
    is_complete: false,
};

/// The names of the `DataType`s, in the order of their numbers.
const DATA_TYPES: &str = "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL \
    QINT8 QUINT8 QINT32 BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 \
    UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ \
    FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN";

#[cfg(feature = "server")]
pub fn data_type_name(number: i32) -> Option<String> {
    let name = DATA_TYPES.split(' ').nth(usize::try_from(number % 100).ok()?)?;
    Some(format!("DT_{name}{}", if number >= 100 { "_REF" } else { "" }))
}

/// The number of a name such as `DT_FLOAT` or `DT_FLOAT_REF`.
pub fn data_type(name: &str) -> Option<i128> {
    let name = name.strip_prefix("DT_")?;
    let (name, first) = name.strip_suffix("_REF").map_or((name, 0), |base| (base, 100));
    DATA_TYPES.split(' ').zip(first..).find(|(known, _)| *known == name).map(|(_, number)| number)
}
