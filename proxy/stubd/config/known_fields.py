"""The fields of ModelConfig that stubd implements, refuses, or knows to be safe to ignore.

The schema comes from whichever tritonclient is installed. A field that a later one adds would
otherwise parse, and then be ignored.
"""

_NAMES = """
    name platform backend runtime default_model_filename cc_model_filenames max_batch_size
    version_policy latest num_versions all specific versions
    input output data_type format dims reshape shape is_shape_tensor allow_ragged_batch optional
    is_non_linear_format_io label_filename batch_input batch_output kind target_name source_input
    dynamic_batching preferred_batch_size max_queue_delay_microseconds preserve_ordering
    priority_levels default_priority_level default_queue_policy priority_queue_policy
    timeout_action default_timeout_microseconds allow_timeout_override max_queue_size
    sequence_batching direct minimum_slot_utilization oldest max_candidate_sequences
    max_sequence_idle_microseconds iterative_sequence
    control_input control int32_false_true fp32_false_true bool_false_true
    state input_name output_name initial_state zero_data data_file
    use_same_buffer_for_input_output use_growable_memory
    ensemble_scheduling step model_name model_version input_map output_map model_namespace
    max_inflight_requests
    instance_group count gpus secondary_devices device_id profile passive host_policy
    rate_limiter resources global priority
    parameters string_value model_warmup batch_size inputs random_data input_data_file
    model_operations op_library_filename model_transaction_policy decoupled
    model_repository_agents agents response_cache enable
    metric_tags model_metrics metric_control metric_identifier family histogram_options buckets
    optimization graph level cuda graphs busy_wait_events graph_spec graph_lower_bound dim
    output_copy_stream execution_accelerators gpu_execution_accelerator cpu_execution_accelerator
    input_pinned_memory output_pinned_memory gather_kernel_buffer_threshold eager_batching
"""
KNOWN_FIELDS = frozenset(_NAMES.split())
