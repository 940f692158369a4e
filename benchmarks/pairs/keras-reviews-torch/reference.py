"""A review rater of stock Keras layers: a masked recurrent branch with attention, and an n-gram branch."""

import keras
from data import checkpoint
from keras import layers


def build():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((8,), dtype="int32")
    embedded = layers.Embedding(50, 10, mask_zero=True, name="tokens")(tokens)
    mask = keras.ops.not_equal(tokens, 0)  # given to later layers, as recurrent layers may not pass it on

    x = layers.Bidirectional(layers.LSTM(7, return_sequences=True), name="lower")(embedded)
    x = layers.Bidirectional(layers.LSTM(7, return_sequences=True), name="upper")(x, mask=mask)
    x = layers.GRU(12, return_sequences=True, name="reader")(x, mask=mask)
    attended = layers.MultiHeadAttention(3, 4, name="attend")(x, x, attention_mask=mask[:, None, :])
    x = layers.LayerNormalization(name="norm")(layers.Add()([x, attended]))
    summary = layers.GlobalAveragePooling1D()(x, mask=mask)

    # Conv1D drops the mask, so this branch reads the padding too.
    ngrams = layers.Conv1D(6, 4, padding="same", activation="relu", name="ngrams")(embedded)
    features = layers.Concatenate()([summary, layers.GlobalMaxPooling1D()(ngrams)])

    model = keras.Model(tokens, layers.Dense(5, name="stars")(features), name="rater")
    for name, weights in checkpoint().items():
        model.get_layer(name).set_weights(weights)
    return model
