"""What fails under `--device sim`: each fault, and regular expressions for its tests. They are strict xfails."""

KNOWN_FAULTS = {
    "Sequence numbers are per thread.": ["test_a_model_that_returns_an_input_gradient"],
    "Variance has no guard against cancellation off the CPU.": ["test_variance_(of_nearly_equal|survives_a_large)"],
    "A node's device is guessed from a leaf.": ["test_an_input_that_is_a_leaf", "test_a_table_that_stays"],
    "The backward thread does not see disable().": ["test_disable_around_a_checkpoint"],
    "Not every device reports its free memory.": ["test_a_large_result_on_any_back_end"],
    "Eigenvectors are taken in float64 on the device.": ["test_the_hessians_diagonal_without_float64"],
    "MPS's linear node has no rule.": ["test_the_linear_node_of_mps"],
    "cuDNN's RNN and the fused cells have no rule.": [
        r"test_(packed_sequences_get|ggn_products_through_a_frozen|fused_cells)",
        r"::test_(?!ggn_products|hessian_diag)\w+\[(packed_sequences|packed_bidirectional_tagger|cells_in_a_loop)",
        r"test_hessian_diagonals_and_products\[packed",
    ],
    "Indices for NumPy are made on the default device.": [
        r"test_(indexing_under|predictions_selected_by|a_shuffle_inside|a_parameter_without_factors)",
        r"\[routed|test_mixing\w+\[(mixup|group means|an index)",
    ],
    "verify and spectrum use a CPU generator for the default device.": [
        r"test_verify_(under|takes|agrees\w+\[(?!Batch(Dot|L2)?Grad|Clipped|SumGrad|Variance)|catches.*Exact)",
        r"test_(spectra_under|a_volume_net|the_trace_|density|plot_density|the_global_seed.*optional\[(?!top))",
    ],
}
