//! The names of the fields: for reading configuration files, and for sizing requests.

use crate::proto::schema::Kind::{self, Bool, Bytes, Message, Once, Unread};
#[cfg(feature = "server")]
use crate::proto::schema::map_of;
use crate::proto::schema::{I64, Schema, UNREAD, schemas};

const COUNT: Kind = Kind::Int { min: 0, max: u32::MAX as u64 };

schemas! {
    MODEL_SERVER_CONFIG true {
        model_config_list = 1 Once(&Message(&MODEL_CONFIG_LIST)),
        custom_model_config = 2 Message(&UNREAD),
    }
    MODEL_CONFIG_LIST true { config = 1 Message(&MODEL_CONFIG) }
    MODEL_CONFIG true {
        name = 1 Once(&Bytes), base_path = 2 Once(&Bytes), model_type = 3 Unread,
        model_platform = 4 Once(&Bytes), logging_config = 6 Message(&UNREAD),
        model_version_policy = 7 Once(&Message(&VERSION_POLICY)),
        version_labels = 8 Message(&LABEL),
    }
    LABEL true { key = 1 Once(&Bytes), value = 2 Once(&I64) }
    VERSION_POLICY true {
        latest = 100 Once(&Message(&LATEST)), all = 101 Once(&Message(&ALL)),
        specific = 102 Once(&Message(&SPECIFIC)),
    }
    LATEST true { num_versions = 1 Once(&COUNT) }
    ALL true {}
    SPECIFIC true { versions = 1 I64 }

    BATCHING_PARAMETERS true {
        max_batch_size = 1 Once(&Message(&INTEGER)), batch_timeout_micros = 2 Once(&Message(&INTEGER)),
        max_enqueued_batches = 3 Once(&Message(&INTEGER)), num_batch_threads = 4 Once(&Message(&INTEGER)),
        thread_pool_name = 5 Once(&Message(&STRING)), allowed_batch_sizes = 6 I64,
        pad_variable_length_inputs = 7 Once(&Bool),
        enable_large_batch_splitting = 8 Once(&Message(&BOOLEAN)),
        max_execution_batch_size = 9 Once(&Message(&INTEGER)),
    }
    INTEGER true { value = 1 Once(&I64) }
    STRING true { value = 1 Once(&Bytes) }
    BOOLEAN true { value = 1 Once(&Bool) }
}

#[cfg(feature = "server")]
schemas! {
    MONITORING_CONFIG true { prometheus_config = 1 Once(&Message(&PROMETHEUS_CONFIG)) }
    PROMETHEUS_CONFIG true { enable = 1 Once(&Bool), path = 2 Once(&Bytes) }
    SSL_CONFIG true {
        server_key = 1 Once(&Bytes), server_cert = 2 Once(&Bytes), custom_ca = 3 Once(&Bytes),
        client_verify = 4 Once(&Bool),
    }

    PREDICT_REQUEST false {
        inputs = 2 map_of!(Message(&crate::proto::schema::TENSOR)), output_filter = 3 Bytes,
    }
    EXAMPLES_REQUEST false { input = 2 Message(&INPUT) }
    MULTI_INFERENCE_REQUEST false { tasks = 1 Message(&UNREAD), input = 2 Message(&INPUT) }
    INPUT false {
        example_list = 1 Message(&EXAMPLE_LIST), example_list_with_context = 2 Message(&EXAMPLE_LIST),
    }
    EXAMPLE_LIST false { examples = 1 Bytes }
    MODEL_REQUEST false { metadata_field = 2 Bytes }
    RELOAD_CONFIG_REQUEST false { config = 1 Message(&MODEL_SERVER_CONFIG) }
}
