package dev.trainbridge.djl.array;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.internal.NDArrayEx;
import ai.djl.ndarray.types.DataType;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.View;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Fourier;
import java.util.function.Supplier;

/**
 * DJL's face of one of our arrays. Its superclasses hold one group of operations each, and this
 * class those on complex numbers.
 */
public final class DjlArray extends ShapedArray {
    DjlArray(
            DjlManager manager,
            Device device,
            dev.trainbridge.ndarray.NDArray values,
            DataType type) {
        super(manager, device, values, type);
    }

    @Override
    public NDArrayEx getNDArrayInternal() {
        return new DjlArrayEx(this);
    }

    @Override
    public NDArray complex() {
        Settings.check(
                !isScalar() && ours().size(-1) == 2,
                "An array of shape "
                        + getShape()
                        + " is not complex numbers. Give it a last axis of 2.");
        View.Source source = now();
        NDArray pairs = complexOf(this::ours);
        return getDataType() == DataType.FLOAT32 ? view(source, pairs) : pairs;
    }

    @Override
    public NDArray real() {
        return view(now(), result(isComplex() ? stored() : ours()));
    }

    @Override
    public NDArray conj() {
        return isComplex() ? complexOf(() -> Fourier.conjugate(stored())) : duplicate();
    }

    @Override
    public NDArray fft(long length, long axis) {
        return complexOf(() -> Fourier.transform(pairs(), length, axis, false));
    }

    @Override
    public NDArray ifft(long length, long axis) {
        return complexOf(() -> Fourier.transform(pairs(), length, axis, true));
    }

    @Override
    public NDArray rfft(long length, long axis) {
        return complexOf(() -> Fourier.half(ours(), length, axis));
    }

    @Override
    public NDArray irfft(long length, long axis) {
        return result(Elementwise.fused(() -> Fourier.signal(pairs(), length, axis)));
    }

    @Override
    public NDArray fft2(long[] sizes, long[] axes) {
        return complexOf(() -> onEachAxis(sizes, axes, false));
    }

    @Override
    public NDArray ifft2(long[] sizes, long[] axes) {
        return complexOf(() -> onEachAxis(sizes, axes, true));
    }

    @Override
    public NDArray stft(
            long nFft,
            long hopLength,
            boolean center,
            NDArray window,
            boolean normalize,
            boolean returnComplex) {
        NDArray spectra =
                complexOf(
                        () ->
                                Fourier.shortTime(
                                                ours(),
                                                Math.toIntExact(nFft),
                                                hopLength,
                                                center,
                                                DjlManager.unwrap(window))
                                        .div(normalize ? Math.sqrt(nFft) : 1));
        return returnComplex ? spectra : spectra.real();
    }

    private dev.trainbridge.ndarray.NDArray onEachAxis(long[] sizes, long[] axes, boolean inverse) {
        Settings.check(
                sizes.length == axes.length, "Give a transform one size for each of its axes.");
        dev.trainbridge.ndarray.NDArray z = pairs();
        for (int i = 0; i < axes.length; i++) {
            z = Fourier.transform(z, sizes[i], axes[i], inverse);
        }
        return z;
    }

    private boolean isComplex() {
        return getDataType() == DataType.COMPLEX64;
    }

    private dev.trainbridge.ndarray.NDArray pairs() {
        return isComplex() ? stored() : Fourier.complex(ours());
    }

    private NDArray complexOf(Supplier<dev.trainbridge.ndarray.NDArray> pairs) {
        return result(
                Elementwise.fused(
                        () ->
                                pairs.get()
                                        .toType(
                                                dev.trainbridge.ndarray.types.DataType.FLOAT32,
                                                false)),
                DataType.COMPLEX64);
    }
}
