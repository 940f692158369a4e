"""xcheck's adapter for TensorFlow and Keras."""

from xcheck.tape.protocol import Adapter

adapter = Adapter(
    name="tensorflow",
    requires=("tensorflow", "keras"),
    signs=("tensorflow", "keras", "tf_keras"),
    runtime="xcheck_tensorflow.runtime",
    writer="xcheck_tensorflow.writer",
    files=(".keras", ".h5", "saved_model.pb"),
    exports=("", ".weights.h5", ".index", ".data-00000-of-00001"),
    preloads=("xcheck_tensorflow.startup:preload", "xcheck_tensorflow.runtime", "xcheck_tensorflow.side"),
)
